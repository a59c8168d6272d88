"""ilod replaces only what it wrote, and never reads that as data."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from ilod import InputError
from ilod.commands.demo.scenes import draw_scenes
from ilod.commands.run import publish
from ilod.data import find_splits, load_dataset
from ilod.experiment.results import Results
from ilod.report.images import save_image
from ilod.report.page import write_report

STORED = Path(__file__).parents[1] / "stored/version1"


def test_a_report_leaves_the_users_files_beside_it(tmp_path):
    own = {tmp_path / f"paper.{suffix}": f"my {suffix}" for suffix in ("tex", "md", "csv")}
    for path, text in own.items():
        path.write_text(text)
    for _ in range(2):
        assert write_report([STORED], tmp_path / "paper.html") == [tmp_path / "paper.html"]
    for path, text in own.items():
        with pytest.raises(InputError, match=f"{path.name} would be written over"):
            write_report([STORED], path)
        assert path.read_text() == text


def test_a_report_is_replaced_until_it_is_edited(tmp_path):
    write_report([STORED], tmp_path / "first/a.html")
    folder = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    written = write_report([STORED], folder / "a.html")
    assert len(written) == 4
    for path in reversed(written):
        assert write_report([STORED], path)[0] == path
        path.write_bytes(edited := b" " + path.read_bytes())
        with pytest.raises(InputError, match="would be written over"):
            write_report([STORED], path)
        assert path.read_bytes() == edited


def test_by_products_make_way_for_other_files(tmp_path):
    names = "results.json", "report.html", "a.jpg"
    for name in names:
        (tmp_path / name).write_text('{"mine": 1}')
    for _ in range(2):
        saved = publish(tmp_path, Results.load(STORED / "results.json"))
        drawing = save_image(Image.new("RGB", (8, 8)), tmp_path / "a.jpg")
        found = [Path(path).name for path in (saved["file"], saved["report"], drawing)]
        assert found == ["results-2.json", "report-2.html", "a-2.jpg"]
    assert {(tmp_path / name).read_text() for name in names} == {'{"mine": 1}'}


def test_an_export_replaces_only_an_export(ilod_command, stock_model, tmp_path):
    command = "export", *stock_model, "--format", "torchscript", "--out", tmp_path / "a.pt"
    ilod_command(*command)
    ilod_command(*command, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.2)
    (tmp_path / "a.pt").write_text("my checkpoint")
    with pytest.raises(SystemExit, match=r"a\.pt would be written over"):
        ilod_command(*command)
    assert (tmp_path / "a.pt").read_text() == "my checkpoint"


def test_the_demos_scenes_replace_no_dataset(tmp_path):
    for _ in range(2):
        draw_scenes(tmp_path, {"test": 1})
    (split := tmp_path / "ImageSets/Main/test.txt").write_text("mine")
    with pytest.raises(InputError, match=r"test\.txt would be written over"):
        draw_scenes(tmp_path, {"test": 1})
    assert split.read_text() == "mine"


@pytest.fixture
def yolo(scenes, tmp_path, monkeypatch):
    """A flat YOLO folder of four images, as the working directory."""
    (folder := tmp_path / "data").mkdir()
    for index in range(4):
        shutil.copy(scenes / f"JPEGImages/test_000{index}.jpg", folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text("0 0.5 0.5 0.3 0.3")
    (folder / "classes.txt").write_text("pen")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(("out", "ledger"), [("drawn", True), ("drawn", False), ("test", True)])
def test_drawings_are_not_data(ilod_command, stock_model, yolo, out, ledger):
    before = load_dataset(".").records, find_splits(".")
    ilod_command("predict", *stock_model, ".", "--out", out)
    if not ledger:  # As version 0.1.0 left it.
        (yolo / out / ".ilod-written").unlink()
    assert (load_dataset(".").records, find_splits(".")) == before


def test_a_saved_listing_does_not_hide_the_originals(ilod_command, stock_model, yolo):
    Path("predictions.json").write_text(ilod_command("predict", *stock_model, ".", "--json").out)
    assert len(load_dataset(".").records) == 4


def test_a_model_folder_inside_the_data_can_be_run_again(ilod_command, stock_model, yolo):
    command = "add", *stock_model, ".", "--out", "model", "--iters", 1, "--resume"
    ilod_command(*command)
    (yolo / "model/.ilod-written").unlink()
    assert "already in model" in ilod_command(*command).err
    (yolo / "model/ilod.json").unlink()  # As if it were unfinished.
    assert len(load_dataset(".").records) == 4


def test_a_drawing_is_not_taken_for_an_annotated_image(ilod_command, stock_model, scenes, tmp_path):
    shutil.copytree(scenes / "Annotations", tmp_path / "data/labels")
    photos = shutil.copytree(scenes / "JPEGImages", tmp_path / "data/photos")
    ilod_command("predict", *stock_model, photos, "--out", tmp_path / "data/drawn")
    assert {Path(x["file_name"]).parent for x in load_dataset(photos.parent).records} == {photos}
