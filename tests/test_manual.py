"""The manual's examples, run on drawn scenes with a tiny detector."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer

from ilod import add_ilod_config
from ilod.checkpoint.model_folder import ModelFolder
from ilod.cli.main import main
from ilod.commands.demo.scenes import draw_scenes
from ilod.config.keys import flatten
from ilod.data import load_dataset
from ilod.data.catalog import register
from ilod.data.protocol import training_records
from ilod.data.seen import seen_by
from ilod.methods import METHODS

ROOT = Path(__file__).resolve().parents[1]
SHORT = ["MODEL.WEIGHTS", "", "SOLVER.MAX_ITER", "2", "INPUT.MIN_SIZE_TEST", "64"]
TINY_VIT = ["MODEL.VIT.NAME", "test_vit", "INPUT.MIN_SIZE_TRAIN", "64"]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture
def folder(tmp_path, scenes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "my_data")
    Path("old_images").mkdir()
    shutil.copy(scenes / "JPEGImages/test_0000.jpg", "old_images/a.jpg")
    draw_scenes(Path("older"), {"trainval": 2}, seed=1)
    Path("older/JPEGImages").rename("older_images")


def test_the_tutorial(folder):
    for line in "".join(examples("tutorial.md", "console")).splitlines():
        arguments = shlex.split(line)[1:]
        short = {"train": [*SHORT, *TINY_VIT], "add": SHORT[2:]}.get(arguments[0], [])
        # An untrained detector detects nothing to measure retention by.
        gated = "--min-retention" in arguments
        with pytest.raises(SystemExit, match=r"^3$") if gated else contextlib.nullcontext():
            main([*arguments, *short, *(["MODEL.ROI_HEADS.SCORE_THRESH_TEST", "1"] * gated)])
    assert all(Path(name).is_file() for name in ("drawn/a.jpg", "second.pt", "second.html"))

    api, pipeline = examples("tutorial.md", "python")
    exec(api, names := {})
    assert list(names["results"]["per_class"]) == ModelFolder(Path("second")).class_names

    mapped = []

    class MyTrainer(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            mapper = DatasetMapper(cfg, True)
            return build_detection_train_loader(cfg, mapper=lambda x: mapped.append(x) or mapper(x))

    register(
        "mine", lambda: training_records(load_dataset("my_data"), ["star"], ["star"]), ["star"]
    )
    starred = {record["file_name"] for record in DatasetCatalog.get("mine")}
    add_ilod_config(cfg := get_cfg())
    cfg.merge_from_file("first/config.yaml")
    own = ["DATASETS.TRAIN", ("mine",), "DATASETS.TEST", ("mine",), "DATALOADER.NUM_WORKERS", 0]
    cfg.merge_from_list([*own, "OUTPUT_DIR", "pipeline"])
    exec(pipeline, {"cfg": cfg, "MyTrainer": MyTrainer})
    assert {box["category_id"] for record in mapped for box in record["annotations"]} == {3}
    assert ModelFolder(Path("pipeline")).class_names == ["circle", "square", "triangle", "star"]
    records = load_dataset("my_data").records
    before, after = (seen_by(f"{x}/model_final.pth").among(records) for x in ("first", "pipeline"))
    assert (after == before | np.isin([x["file_name"] for x in records], list(starred))).all()


def test_a_protocol_of_ones_own(folder):
    Path("mine.yaml").write_text(examples("protocols.md", "yaml")[0])
    main(["run", "--config-file", "mine.yaml", *SHORT, "OUTPUT_DIR", "out"])
    assert ModelFolder(Path("out/step2")).class_names == ["star", "circle", "square", "cross"]


def test_the_config_reference_has_every_key_and_its_default(monkeypatch):
    for name in [name for name, x in METHODS.items() if not x.__module__.startswith("ilod.")]:
        monkeypatch.delitem(METHODS, name)
    add_ilod_config(cfg := get_cfg())
    rows = re.findall(
        r"^\| `(ILOD\S+)` \| (?:`(.*?)` )?\|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert dict(rows) == {key: str(value) for key, value in flatten(cfg.ILOD, "ILOD.").items()}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
