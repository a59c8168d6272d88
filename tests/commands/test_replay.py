import json
import shutil
from pathlib import Path

import pytest

from ilod import InputError
from ilod.commands.comparison import read_check
from ilod.commands.demo.scenes import draw_scenes
from ilod.commands.replay import with_replay
from ilod.commands.training_data import prepare_training_data
from ilod.data import load_dataset
from ilod.data.seen import seen_by

OLD = ["circle", "square", "moon"]


@pytest.fixture(scope="module")
def old_scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("old") / "scenes"
    draw_scenes(root, {"trainval": 6, "test": 3}, seed=1)
    return root


@pytest.fixture
def plain(old_scenes, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    for file in old_scenes.glob("JPEGImages/trainval*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture
def prepared(scenes):
    return prepare_training_data(scenes, old_classes=OLD, classes=["star"])


def test_a_dataset_is_complete_for_its_classes_and_a_folder_for_none(prepared, old_scenes, plain):
    labelled = with_replay(prepared, [old_scenes], [], {"star": "sun"}, ["square"]).replayed
    assert [x["complete_classes"] for x in labelled] == [[0]] * 6
    assert {box["category_id"] for x in labelled for box in x["annotations"]} == {0, 1}
    unlabelled = with_replay(prepared, [plain], [], {}, []).replayed
    assert [(x["complete_classes"], x["annotations"]) for x in unlabelled] == [([], [])] * 6


def test_what_is_measured_on_or_corrected_is_never_replayed(prepared, scenes, plain, tmp_path):
    (check := tmp_path / "check").mkdir()
    shutil.copy(plain / "trainval_0002.jpg", check / "other_name.jpg")
    for side in prepared.train, prepared.val:
        shutil.copy(side[0]["file_name"], plain / f"copy_{Path(side[0]['file_name']).name}")
    replayed = with_replay(prepared, [plain], [read_check(check, {})], {}, []).replayed
    assert [Path(x["file_name"]).stem[-1] for x in replayed] == list("01345")
    with pytest.raises(InputError, match="every image is also in the data or in --check"):
        with_replay(prepared, [check], [read_check(check, {})], {}, [])


def test_replayed_images_count_as_seen(ilod_command, stock_model, scenes, old_scenes, tmp_path):
    arguments = *stock_model, scenes, "--iters", 2, "--replay", old_scenes, "--out"
    ilod_command("add", *arguments, out := tmp_path / "out")
    assert json.loads((out / "results.json").read_text())["replayed"] == 6
    seen = seen_by(str(out / "model_final.pth"))
    assert seen.among(load_dataset(old_scenes).records).all()
    assert not seen.among(load_dataset(old_scenes, "test").records).any()
    with pytest.raises(SystemExit, match="the data was"):
        ilod_command("add", *arguments, out, "--partial", "star")
    with pytest.raises(SystemExit, match="mma cannot honour"):
        ilod_command("add", *arguments, tmp_path / "other", "--method", "mma")


def test_a_plain_folder_can_be_free_of_a_class(ilod_command, stock_model, plain, tmp_path):
    arguments = "add", *stock_model, plain, "--iters", 2, "--out", tmp_path / "out"
    with pytest.raises(SystemExit, match="no dataset found"):
        ilod_command(*arguments)
    ilod_command(*arguments, "--complete", "moon")
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["new_classes"], results["known_classes"]) == ([], ["moon"])
    assert results["retention"]["per_class"]["moon"]["detections"] == 0
