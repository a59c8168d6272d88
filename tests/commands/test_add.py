import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import tiny
from ilod import InputError
from ilod.checkpoint.model_folder import ModelFolder
from ilod.commands.comparison import shortfalls
from ilod.commands.name_check import doubts
from ilod.commands.training_data import prepare_training_data
from ilod.config.keys import differences, flatten
from ilod.data import load_dataset
from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.retention import Comparison

QUICK = ["--iters", 2]


def read(path):
    return json.loads(path.read_text())


def test_adding_twice_from_a_stock_checkpoint(ilod_command, stock_model, scenes, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    _, said = ilod_command(
        "add", *stock_model, scenes, "--out", first, "--classes", "STAR,circle", *QUICK
    )
    assert (
        "New classes: star\nKnown classes: Circle\nIgnored classes: cross, square, triangle" in said
    )
    ilod_command("add", first, scenes, "--out", second, "--rename", "cross=Moon", *QUICK)

    folder = ModelFolder(second)
    assert folder.class_names == ["Circle", "SQUARE", "moon", "star", "triangle"]
    assert [step["method"] for step in folder.steps] == ["given", "completion", "completion"]
    configs = (flatten(yaml.safe_load(x.read_text())) for x in (stock_model[2], folder.config))
    assert {line.split()[0] for line in differences(*configs)} == {
        "MODEL.WEIGHTS", "MODEL.ROI_HEADS.NUM_CLASSES", "DATASETS.TRAIN", "DATASETS.TEST",
        "OUTPUT_DIR", "SOLVER.MAX_ITER",
    }  # fmt: skip
    assert list(read(second / "results.json")["retention"]["per_class"]) == folder.class_names[:4]
    assert (second / "old_model.jpg").is_file()
    assert "triangle" in (second / "report.html").read_text()


def test_the_printed_lines_work_without_ilod_after_a_move(
    ilod_command, stock_model, scenes, tmp_path
):
    names = ["--rename", "star=<b>", "--rename", "cross==1+1", "--rename", "triangle=猫 a/b"]
    printed, _ = ilod_command("add", *stock_model, scenes, "--out", tmp_path / "a", *names, *QUICK)
    (tmp_path / "a").rename(tmp_path / "moved")
    lines = printed.partition("alone:\n\n")[2].replace(str(tmp_path / "a"), "moved").splitlines()
    program = "\n".join(line.strip() for line in lines) + (
        "\nimport sys, numpy\nfrom detectron2.utils.visualizer import Visualizer"
        "\npicture = numpy.full((60, 80, 3), 99, 'uint8')"
        "\nVisualizer(picture, metadata).draw_instance_predictions(predictor(picture)['instances'])"
        "\nassert 'ilod' not in sys.modules"
        "\nassert metadata.thing_classes[3:] == ['=1+1', '<b>', '猫 a/b']"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, cwd=tmp_path)


def test_nothing_is_written_over(ilod_command, stock_model, scenes, tmp_path):
    out = tmp_path / "out"
    ilod_command("add", *stock_model, scenes, "--out", out, *QUICK)
    weights = (out / "model_final.pth").read_bytes()
    assert "already in" in ilod_command("add", *stock_model, scenes, "--out", out, *QUICK).err
    for model, target, options, cause in [
        ([out], out, [], "holds the model that is to be extended"),
        (stock_model, scenes, [], "already holds other files"),
        (stock_model, out, ["--seed", 1], "SEED was 0, and is now 1"),
        (stock_model, tmp_path / "new", ["--method", "joint"], "needs the old data"),
        (stock_model, tmp_path / "new", ["--classes", "sun"], "has no class 'sun'"),
        (stock_model, tmp_path / "new", ["--rename", "sun=moon"], "has no class 'sun'"),
        (stock_model, tmp_path / "new", ["--check", tmp_path / "gone"], "gone"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            ilod_command("add", *model, scenes, "--out", target, *options, *QUICK)
    assert (out / "model_final.pth").read_bytes() == weights
    assert not (tmp_path / "new").exists()


def test_checked_pictures_are_never_trained_on(ilod_command, stock_model, scenes, tmp_path):
    (check := tmp_path / "check").mkdir()
    shutil.copy(scenes / "JPEGImages/trainval_0003.jpg", check / "renamed.jpg")
    Image.new("RGB", (40, 90)).save(check / "other.png")
    options = "--check", check, "--check", scenes, "--min-retention", "100", *QUICK
    with pytest.raises(SystemExit) as stop:  # With no proposal, nothing vouches for anything.
        silent = "MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 1000
        ilod_command("add", *stock_model, scenes, "--out", tmp_path / "out", *options, *silent)
    assert stop.value.code == 3
    trained = read(tmp_path / "out/split.json")["train"]
    assert len(trained) == 15
    assert not any("0003" in name for name in trained)
    retention = read(tmp_path / "out/results.json")["retention"]
    assert retention["pictures"] == 6 + 2
    assert retention["unseen"] == ["Circle", "SQUARE", "moon"]


def test_a_lesson_withholds_other_labels_and_keeps_background(unpacked):
    data = unpacked("aquarium")
    lesson = prepare_training_data(data, old_classes=["Fish"], classes=["shark", "puffin"])
    assert lesson.class_names == ["Fish", "shark", "puffin"]
    assert {box["category_id"] for x in lesson.train for box in x["annotations"]} == {1, 2}
    assert sum(not record["annotations"] for record in lesson.train) == 1
    assert {box["category_id"] for x in lesson.val for box in x["annotations"]} == {0, 1, 2}
    assert prepare_training_data(data).ignored == ["creatures"]
    with pytest.raises(InputError, match="no box to learn 'creatures'"):
        prepare_training_data(data, classes=["creatures", "fish"])


def test_train_holds_out_pictures_and_eval_keeps_to_them(ilod_command, scenes, tmp_path):
    (data := tmp_path / "loose").mkdir()
    for path in [*scenes.glob("JPEGImages/*"), *scenes.glob("Annotations/*")]:
        shutil.copy(path, data)
    settings = ["MODEL.WEIGHTS", "", "INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64]
    ilod_command("train", data, *settings, "--out", tmp_path / "out", *QUICK)
    split = read(tmp_path / "out/split.json")
    assert sorted(split["train"] + split["val"]) == [
        Path(x["file_name"]).name for x in load_dataset(data).records
    ]
    assert 0 < len(split["val"]) < 8
    results = json.loads(ilod_command("eval", tmp_path / "out", data, "--json").out)
    assert results["images"] == len(split["val"])
    assert results["per_class"] == read(tmp_path / "out/results.json")["steps"][0]["per_class"]


def test_trainable_batch_norm_keeps_the_old_statistics(tmp_path):
    model = tiny.student(tmp_path, values={"MODEL.RESNETS.NORM": "BN"})
    before = tiny.snapshot(model)
    model(tiny.batch())
    assert tiny.same_state(model.state_dict(), before)


def rows(kind, *entries):
    """Entries are a class, the left edge of a box, and a score."""
    classes, left, scores = np.array(entries).reshape(-1, 3).T
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], 1)
    last = [scores] if kind is Detections else [scores < 0] * 2
    return kind(np.zeros(len(left), int), classes.astype(int), boxes, *last)


def test_retention_worked_by_hand():
    before = rows(
        Detections,
        (0, 0, 0.9),
        (0, 20, 0.51),
        (0, 40, 0.8),
        (1, 60, 0.9),
        (1, 80, 0.9),
        (2, 99, 0.4),
    )
    after = rows(Detections, (0, 1, 0.9), (0, 20, 0.49), (0, 40, 0.1), (0, 60, 0.9), (3, 80, 0.9))
    # The old model was wrong at 80, where the new labels show class 3.
    retention = Comparison.of(before, after, rows(GroundTruth, (3, 80, 0))).retention(
        ["a", "b", "c"], 1
    )
    assert retention["per_class"] == {
        "a": {"retention": pytest.approx(200 / 3), "detections": 3, "taken_over": 0, "added": 0},
        "b": {"retention": 0, "detections": 1, "taken_over": 1, "added": 0},
        "c": {"retention": None, "detections": 0, "taken_over": 0, "added": 0},
    }
    assert (retention["retention"], retention["unseen"]) == (50, ["c"])
    assert not shortfalls(retention, 50)
    assert shortfalls(retention, 51) == ["50.0% overall"]
    retention["per_class"]["b"]["detections"] = 10
    assert shortfalls(retention, 50) == ["0.0% of 'b'"]


def test_an_object_that_another_class_takes_over_is_lost():
    before = rows(Detections, (0, 0, 0.9), (0, 20, 0.9), (0, 40, 0.6), (1, 40, 0.8), (0, 60, 0.9))
    after = rows(
        Detections,
        *((0, 0, 0.35), (2, 0, 0.9)),  # Taken over, though the old class is still there.
        *((0, 20, 0.9), (2, 20, 0.35)),
        *((0, 40, 0.6), (1, 40, 0.8)),  # As it always was.
        *((0, 60, 0.4), (1, 60, 0.7)),  # Taken over by an old class.
    )
    comparison = Comparison.of(before, after, rows(GroundTruth), num_old=2)
    assert comparison.kept.tolist() == [False, True, True, True, False]
    retention = comparison.retention(["a", "b"], 1)
    assert (retention["retention"], retention["taken_over"], retention["added"]) == (60, 2, 0)


def test_false_boxes_of_a_new_class_on_old_images_count():
    old = [(0, 20 * i, 0.9) for i in range(53)]
    before, after = (
        rows(Detections, *old),
        rows(Detections, *old, *((1, -20 * i, 0.8) for i in range(1, 48))),
    )
    retention = Comparison.of(before, after, rows(GroundTruth), num_old=1).retention(["a"], 1)
    assert (retention["retention"], retention["added"]) == (53, 47)
    assert shortfalls(retention, 90) == ["53.0% overall"]
    # In an image of the new class, its AP is the judge.
    mixed = Comparison.of(before, after, rows(GroundTruth, (1, -20, 0)), num_old=1)
    assert mixed.retention(["a"], 1)["retention"] == 100


def test_a_dropped_false_detection_is_no_loss_where_its_class_is_labelled():
    before, after = (
        rows(Detections, (0, 0, 0.9), (0, 20, 0.9), (1, 40, 0.9)),
        rows(Detections, (0, 0, 0.9)),
    )
    comparison = Comparison.of(
        before, after, rows(GroundTruth, (0, 0, 0)), np.array([[True, False]])
    )
    by_class = comparison.retention(["a", "b"], 1)["per_class"]
    assert [(x["retention"], x["detections"]) for x in by_class.values()] == [(100, 1), (0, 1)]


def test_names_that_may_mean_something_else_are_questioned():
    names = ["mouse", "car", "automobile", "kite"]
    truth = rows(
        GroundTruth,
        *((category, 20 * (3 * category + i), 0) for category in range(4) for i in range(3)),
    )
    found = rows(Detections, *((1, 20 * i, 0.9) for i in range(3, 9)))
    first, second = doubts(found, truth, names, 2)
    assert "finds only 0 of the 3" in first
    assert "--rename 'mouse=my mouse'" in first
    assert "--rename automobile=car" in second
