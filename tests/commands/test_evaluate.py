"""What a model remembers, and what its scores rest on, through the commands."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import ilod
import tiny
from ilod import InputError
from ilod.checkpoint.model_folder import ModelFolder
from ilod.commands.demo.scenes import draw_scenes
from ilod.config.keys import lookup
from ilod.data import load_dataset
from ilod.data.seen import seen_by
from ilod.experiment.plan import FAST_RCNN
from ilod.predictor import Detector

VERSION_1 = Path(__file__).parents[1] / "stored/version1"
SMALL = ["MODEL.WEIGHTS", "", "INPUT.MIN_SIZE_TRAIN", [64], "INPUT.MIN_SIZE_TEST", 64]


def read(path):
    return json.loads(path.read_text())


def loose(folder, count, suffix=".jpg"):
    """Drawn scenes with no splits."""
    draw_scenes(folder.with_name("drawn"), {"a": count}, seed=5)
    shutil.move(folder.with_name("drawn") / "Annotations", folder)
    for path in folder.with_name("drawn").glob("JPEGImages/*"):
        Image.open(path).save(folder / path.with_suffix(suffix).name)
    return folder


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    """The tutorial's two steps on one dataset, which is then moved and its files renamed."""
    root = tmp_path_factory.mktemp("flow")
    data = loose(root / "data", 90)
    options = {"classes": ["circle"], "iters": 1, "settings": SMALL}
    ilod.train(data, root / "first", preset="small", **options)
    check = [data / "a_0000.jpg"]
    ilod.add(root / "first", data, root / "second", classes=["star", "cross"], iters=1, check=check)
    data = data.rename(root / "moved")
    for path in list(data.iterdir()):
        path.rename(path.with_name(f"x{path.name}"))
    return root


def test_nothing_that_a_step_trained_on_is_scored(flow):
    first, second = (read(flow / name / "split.json") for name in ("first", "second"))
    trained = {*first["train"], *second["train"]}
    assert set(first["train"]) & set(second["train"])
    assert second["val"] and not trained & set(second["val"])
    assert ilod.evaluate(flow / "second", flow / "moved")["images"] == 90 - len(trained)


def test_a_model_folder_holds_no_absolute_path(flow):
    files = [path for path in flow.glob("[fs]*/**/*") if path.is_file()]
    assert {"log.txt", "training.json", "report.html", "seen.json"} <= {x.name for x in files}
    assert [path for path in files if bytes(flow.parent) in path.read_bytes()] == []


def test_eval_follows_the_ap_rule(flow, scenes):
    model, by_key = flow / "first", ["ILOD.PROTOCOL.AP_RULE", "voc"]
    assert read(model / "results.json")["steps"][0]["ap_rule"] == "coco"
    assert ilod.evaluate(model, scenes)["ap_rule"] == "coco"
    voc = ilod.evaluate(model, scenes, ap_rule="voc")
    assert "AP50_all_point" in voc and voc == ilod.evaluate(model, scenes, settings=by_key)
    with pytest.raises(InputError, match="must be voc or coco"):
        ilod.evaluate(model, scenes, ap_rule="lvis")


def test_thresholds_are_stored_and_can_be_picked_later(scenes, tmp_path):
    folder = ModelFolder(shutil.copytree(VERSION_1, tmp_path / "model"))
    before = ilod.evaluate(folder.path, scenes, save_thresholds=True)
    after = ilod.evaluate(folder.path, scenes)
    assert (before["thresholds"], after["thresholds"]) == ("default", "stored")
    assert after["F1"] > before["F1"]
    for name, scores in after["per_class"].items():
        assert scores["F1"] == pytest.approx(scores["best_F1"])
        assert scores["best_threshold"] == folder.read().thresholds.get(name)
    assert (folder.format_version, folder.steps) == (1, ModelFolder(VERSION_1).steps)
    ilod.export_to(folder.path, tmp_path / "model.pt", format="torchscript")
    torch.jit.load(tmp_path / "model.pt", _extra_files=(extra := {"thresholds.json": ""}))
    assert json.loads(extra["thresholds.json"]) == [
        x["threshold"] for x in after["per_class"].values()
    ]


def test_five_images_are_all_trained_on_and_give_no_headline(ilod_command, stock_model, tmp_path):
    data, out = loose(tmp_path / "data", 5, ".bmp"), tmp_path / "out"
    printed = ilod_command("add", *stock_model, data, "--out", out, "--iters", 1).out
    assert "no AP" in printed and "trial model" in printed
    assert [len(side) for side in read(out / "split.json").values()] == [5, 0]
    results = read(out / "results.json")
    assert (results["steps"], results["retention"]["pictures"]) == ([], 2)  # Each class is in one.
    assert list(out.rglob("*.pth")) == [out / "model_final.pth"]
    assert "Trial" not in ilod_command("add", *stock_model, data, "--out", out, "--iters", 1).err
    assert read(out / "results.json") == results
    with pytest.raises(InputError, match="trained on all of these images"):
        ilod.evaluate(out, data)

    image = Image.open(data / "a_0000.bmp")
    image.putpixel((0, 0), (1, 2, 3))  # A BMP's top row is at its end.
    image.save(data / "a_0000.bmp")
    with pytest.raises(SystemExit, match="the data was"):
        ilod_command("add", *stock_model, data, "--out", out, "--iters", 1)


def test_one_image_can_be_added_but_gives_no_retention(ilod_command, stock_model, tmp_path):
    options = "--out", tmp_path / "out", "--iters", 1, "--min-retention", 1, "--min-ap", 50
    with pytest.raises(SystemExit, match=r"^3$"):
        ilod_command("add", *stock_model, loose(tmp_path / "data", 1), *options)
    assert read(tmp_path / "out/results.json")["retention"]["retention"] is None
    assert list(read(tmp_path / "out/results.json")["shortfalls"]) == ["min_ap", "min_retention"]


def test_a_mean_over_too_few_objects_is_not_given(ilod_command, stock_model, scenes, tmp_path):
    options = "--out", tmp_path / "out", "--classes", "star", "--iters", 1
    printed = ilod_command("add", *stock_model, scenes, *options).out
    row = read(tmp_path / "out/results.json")["steps"][1]
    stars = row["evidence"]["new"]["objects"]
    assert 0 < stars < 10 and row["AP50_new"] is None and row["AP50"] is not None
    assert re.search(r"new .* too few", printed)
    assert re.search(rf"star +{stars} +[\d.]+ \(\d+-\d+\)", printed)
    assert "Too few validation objects to judge star" in printed
    assert "too few" in (tmp_path / "out/report.html").read_text()


def test_a_high_threshold_is_deployed_but_not_measured_with(stock_model, scenes, tmp_path):
    weights, _, config, _, names = stock_model
    results = {}
    for threshold in 0.05, 0.99:
        pairs, out = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold], tmp_path / str(threshold)
        added = ilod.add(
            weights, scenes, out, config=config, class_names=names, iters=1, settings=pairs
        )
        assert lookup(yaml.safe_load((out / "config.yaml").read_text()), pairs[0]) == threshold
        results[threshold] = added["steps"], added["retention"], ilod.evaluate(out, scenes)
    assert results[0.05] == results[0.99]
    assert results[0.99][2]["AP50"] > 0


def test_add_never_holds_two_models(stock_model, scenes, tmp_path, monkeypatch):
    detectors, loaded, init = [], [], Detector.__init__

    def count(build):
        def counted(cfg):
            loaded.append(sum("_measuring_model" in vars(x) for x in detectors))
            return build(cfg)

        return counted

    monkeypatch.setattr(Detector, "__init__", lambda x, *a: detectors.append(x) or init(x, *a))
    for module in ilod.predictor, ilod.engine.trainer:
        monkeypatch.setattr(module, "build_incremental", count(module.build_incremental))
    weights, _, config, _, names = stock_model
    ilod.add(weights, scenes, tmp_path / "out", config=config, class_names=names, iters=1)
    assert loaded == [0] * 4


@pytest.mark.parametrize(
    ("command", "pairs"),
    [
        ("eval", ["SOLVER.BASE_LR", 0.1]),
        ("eval", ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7]),
        ("eval", ["MODEL.RPN.POST_NMS_TOPK_TRAIN", 9]),
        ("eval", ["TEST.AUG.ENABLED", True]),
        ("add", ["ILOD.PROTOCOL.INCREMENTS", "3,2"]),
        ("add", ["MODEL.WEIGHTS", "other.pth"]),
        ("add", ["SOLVER.STEPS", 5]),
        ("train", ["ILOD.METHOD", "mma"]),
        ("train", ["OUTPUT_DIR", "elsewhere"]),
    ],
)
def test_a_setting_without_effect_is_refused(ilod_command, scenes, tmp_path, command, pairs):
    model, out = [VERSION_1] * (command != "train"), ["--out", tmp_path / "out"]
    with pytest.raises(SystemExit, match=f"`ilod {command}` cannot honour {pairs[0]}"):
        ilod_command(command, *model, scenes, *out * (command != "eval"), *pairs)
    assert not (tmp_path / "out").exists()


def test_original_ilod_is_refused_for_a_model_with_an_rpn(scenes, tmp_path):
    with pytest.raises(InputError, match="has an RPN"):
        ilod.add(VERSION_1, scenes, tmp_path / "out", method="original_ilod")


def test_original_ilod_adds_to_a_fast_rcnn(scenes, tmp_path):
    cfg = tiny.config(values=FAST_RCNN | {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    (config := tmp_path / "config.yaml").write_text(cfg.dump())
    options = {"config": config, "class_names": list("abc"), "classes": ["star"], "iters": 1}
    settings = ["ILOD.PROPOSALS.CACHE_DIR", str(tmp_path / "cache"), "ILOD.PROPOSALS.COUNT", 30]
    weights, out = tiny.checkpoint(tmp_path, cfg), tmp_path / "out"
    results = ilod.add(weights, scenes, out, method="original_ilod", settings=settings, **options)
    assert results["steps"][1]["proposals"] == "EdgeBoxes on gradient edges"


@pytest.mark.parametrize("command", ["train", "eval"])
def test_imports_are_honoured(ilod_command, tmp_path, command):
    (code := tmp_path / f"{command}_first.py").write_text("raise SystemExit('imported')")
    arguments = ["--out", tmp_path / "out", "data"] if command == "train" else [VERSION_1, "data"]
    with pytest.raises(SystemExit, match="imported"):
        ilod_command(command, *arguments, "ILOD.IMPORTS", code)


def test_protocol_steps_remember_their_images(ilod_command, scenes, tmp_path):
    file = tiny.protocol_file(tmp_path, scenes, {"SOLVER.MAX_ITER": 1})
    ilod_command("run", "--config-file", file, "OUTPUT_DIR", tmp_path / "run")
    model = tmp_path / "run/step2"
    assert (
        seen_by(str(ModelFolder(model).weights))
        .among(load_dataset(scenes, "trainval").records)
        .all()
    )
    assert ilod.evaluate(model, scenes)["images"] == 6
    assert not ilod.evaluate(model, scenes, split="trainval")["held_out"]


@pytest.mark.parametrize("moved", [False, True])
def test_version_1_folders_remember_through_their_paths(tmp_path, moved):
    data = loose(tmp_path / "data", 12)
    files = sorted(map(str, data.glob("*.jpg")))
    first, second = (shutil.copytree(VERSION_1, tmp_path / name) for name in ("first", "second"))
    manifest = read(first / "ilod.json")
    (first / "ilod.json").write_text(json.dumps(manifest | {"steps": manifest["steps"][:1]}))
    (first / "split.json").write_text(json.dumps({"train": files[:4], "val": []}))
    (second / "split.json").write_text(json.dumps({"train": files[3:8], "val": files[8:]}))
    (second / "training.yaml").write_text("MODEL: {WEIGHTS: /gone/first/model_final.pth}")
    data = data.rename(tmp_path / "moved") if moved else data
    assert ilod.evaluate(second, data)["images"] == 4
    ilod.add(second, data, tmp_path / "third", classes=["star"], iters=1)
    assert (
        seen_by(str(ModelFolder(tmp_path / "third").weights))
        .among(load_dataset(data).records)[:8]
        .all()
    )
