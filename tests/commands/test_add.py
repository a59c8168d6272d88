import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import ilod
import tiny
from ilod.checkpoint.model_folder import ModelFolder
from ilod.config.keys import differences, flatten
from ilod.data import load_dataset
from ilod.evaluation.retention import Comparison
from ilod.methods.prototypes import Prototypes
from ilod.report.series import group_runs, read_runs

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
    printed, _ = ilod_command(
        "add", first, scenes, "--out", second, "--rename", "cross=Moon", *QUICK
    )
    assert printed.startswith("Learnt:   triangle has AP50")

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

    # The model has one history, in which "old" means the first three classes in every command.
    results = read(second / "results.json")
    assert [[x["step"] for x in results[key]] for key in ("history", "steps")] == [[0, 1], [1, 2]]
    last, scored = results["steps"][-1], ilod.evaluate(second, scenes, rename={"cross": "moon"})
    base = [last["evidence"]["per_class"][name]["objects"] for name in folder.class_names[:3]]
    assert last["evidence"]["old"]["objects"] == sum(base)
    assert all(last[key] == scored[key] for key in ("AP50_old", "AP50_new", "confusion"))
    (line,) = group_runs(read_runs([first, second]))
    assert [step.step for step in line.steps] == [0, 1, 2]
    assert {x["name"] for x in results["examples"]} == {"triangle"}


def test_corrected_classes_get_new_prototypes(ilod_command, stock_model, scenes, tmp_path):
    ilod_command("add", *stock_model, scenes, "--out", tmp_path / "a", *QUICK)
    options = "--out", tmp_path / "b", "--classes", "circle,star", "--partial", "star", *QUICK
    ilod_command("add", tmp_path / "a", scenes, *options)
    before, after = (Prototypes.of(str(tmp_path / x / "model_final.pth")) for x in "ab")
    for name, is_kept in ("Circle", False), ("star", True):
        index = ModelFolder(tmp_path / "b").class_names.index(name)
        old, new = (x.means[x.classes == index] for x in (before, after))
        assert len(old) and len(new)
        assert torch.equal(old, new) == is_kept


def test_the_printed_lines_work_without_ilod_after_a_move(
    ilod_command, stock_model, scenes, tmp_path
):
    names = ["--rename", "star=<b>", "--rename", "cross==1+1", "--rename", "triangle=猫 a/b"]
    printed, _ = ilod_command("add", *stock_model, scenes, "--out", tmp_path / "a", *names, *QUICK)
    (tmp_path / "a").rename(tmp_path / "moved")
    lines = printed.partition("alone:\n\n")[2].replace(str(tmp_path / "a"), "moved").splitlines()
    program = "\n".join(line.strip() for line in lines) + (
        "\nimport sys, numpy\nfrom detectron2.utils.visualizer import Visualizer"
        "\nimage = numpy.full((60, 80, 3), 99, 'uint8')"
        "\nVisualizer(image, metadata).draw_instance_predictions(predictor(image)['instances'])"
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


def test_checked_images_are_never_trained_on(ilod_command, stock_model, scenes, tmp_path):
    (check := tmp_path / "check").mkdir()
    shutil.copy(scenes / "JPEGImages/trainval_0003.jpg", check / "renamed.jpg")
    Image.new("RGB", (40, 90)).save(check / "other.png")
    options = "--check", check, "--check", scenes, "--min-retention", "100", *QUICK
    with pytest.raises(SystemExit) as stop:  # With no proposal, the old model detects nothing.
        silent = "MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 1000
        ilod_command("add", *stock_model, scenes, "--out", tmp_path / "out", *options, *silent)
    assert stop.value.code == 3
    trained = read(tmp_path / "out/split.json")["train"]
    assert len(trained) == 15
    assert not any("0003" in name for name in trained)
    retention = read(tmp_path / "out/results.json")["retention"]
    assert retention["pictures"] == 6 + 2
    assert retention["unseen"] == ["Circle", "SQUARE", "moon"]


def test_train_holds_out_images_and_eval_keeps_to_them(ilod_command, scenes, tmp_path):
    (data := tmp_path / "loose").mkdir()
    for path in [*scenes.glob("JPEGImages/*"), *scenes.glob("Annotations/*")]:
        shutil.copy(path, data)
    settings = ["MODEL.WEIGHTS", "", "INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64]
    ilod_command("train", data, "--preset", "small", *settings, "--out", tmp_path / "out", *QUICK)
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


def test_latin_1_file_names(ilod_command, stock_model, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(Comparison, "worst", lambda *_: [0])  # So that the results name a file.
    (data := tmp_path / "data").mkdir()
    prefix = os.fsdecode(b"caf\xe9_")
    for path in [*scenes.glob("JPEGImages/*"), *scenes.glob("Annotations/*")]:
        shutil.copy(path, data / (prefix + path.name))
    ilod_command("add", *stock_model, data, "--out", (out := tmp_path / "out"), *QUICK)
    split, regressions = read(out / "split.json"), read(out / "results.json")["regressions"]
    assert all((data / name).is_file() for name in split["train"] + split["val"])
    assert regressions and all((data / entry["file"]).is_file() for entry in regressions)
    assert "caf?_" in (out / "report.html").read_text()
