import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import ilod
import tiny
from architectures import ARCHITECTURES
from ilod.checkpoint.model_folder import ModelFolder
from ilod.checkpoint.weights import read_checkpoint, write_tensors
from ilod.data.seen import seen_by
from ilod.methods.prototypes import Prototypes

VERSION_2 = Path(__file__).parents[1] / "stored/version2"


@pytest.fixture
def model(tmp_path):
    """circle and cross from step 0, square from step 1, and star from step 2."""
    folder = ModelFolder(shutil.copytree(VERSION_2, tmp_path / "model"))
    folder.save_thresholds({"circle": 0.1, "cross": 0.2, "square": 0.3, "star": 0.4})
    write_tensors(folder.method_memory, {"x": torch.ones(4)})
    return folder


@pytest.mark.parametrize("name", ["mask c4", "cascade mask", "agnostic mask", "frozen vit"])
def test_every_per_class_layer_follows(tmp_path, name):
    kind, values = ARCHITECTURES[name]
    cfg = tiny.config(kind, values | {"MODEL.ROI_HEADS.NUM_CLASSES": 4})
    (config := tmp_path / "config.yaml").write_text(cfg.dump())
    weights, out = tiny.checkpoint(tmp_path, cfg), ModelFolder(tmp_path / "out")
    ilod.edit(
        weights,
        out.path,
        remove=["a"],
        merge={"x": ["b", "d"]},
        config=config,
        class_names=[*"abcd"],
    )

    ilod.add_ilod_config(edited := get_cfg())
    edited.merge_from_file(out.config)
    before, after = (read_checkpoint(str(x))["model"] for x in (weights, out.weights))
    build_model(edited).load_state_dict(after)  # A stock GeneralizedRCNN, strictly.
    for key, rows in before.items():
        if "cls_score" in key:
            assert len(after[key]) == 3 and torch.equal(after[key][-1], rows[-1])
        elif after[key].shape != rows.shape:
            _, b, c, d = rows.chunk(4)
            torch.testing.assert_close(after[key], torch.cat([(b + d) / 2, c]))
        else:
            assert torch.equal(after[key], rows)


def test_the_folder_stays_consistent(ilod_command, model, tmp_path):
    out = ModelFolder(tmp_path / "out")
    edits = "--remove", "circle", "--merge", "star,cross=spiky", "--rename", "square=[b]box"
    printed = ilod_command("edit", model.path, "--out", out.path, *edits).out
    rows = [line.split() for line in printed.splitlines()]
    assert ["circle", "0", "(removed)"] in rows and ["star", "3", "0", "spiky"] in rows
    assert [step["new_classes"] for step in out.steps] == [["spiky"], ["[b]box"], []]
    assert out.read().thresholds == pytest.approx({"spiky": 0.3, "[b]box": 0.3})
    assert seen_by(str(out.weights)) == seen_by(str(model.weights))
    assert not out.method_memory.exists()
    before, after = (Prototypes.of(str(x.weights)) for x in (model, out))
    assert torch.equal(after.means[after.classes == 1], before.means[before.classes == 2])
    assert (after.classes == 0).sum() == torch.isin(before.classes, torch.tensor([1, 3])).sum() > 0

    original, summary = ilod.inspect(model.path), ilod.inspect(out.path)
    assert summary["classes"]["[b]box"] == original["classes"]["square"] | {"index": 1}
    assert summary["classes"]["spiky"]["AP50"] is None
    assert "removed circle; merged cross, star as spiky" in ilod_command("inspect", out.path).out
    ilod_command("report", out.path, "--out", tmp_path / "report.html")
    assert "was not scored itself" in (tmp_path / "report.html").read_text()


def test_renaming_changes_no_detection(ilod_command, model, tmp_path):
    out = ModelFolder(tmp_path / "out")
    shown = ilod_command("edit", model.path, "--out", out.path, "--rename", "star=sun", "--json")
    assert json.loads(shown.out)["class_names"] == ["circle", "cross", "square", "sun"]
    image = (np.arange(64 * 96 * 3) % 251).astype(np.uint8).reshape(64, 96, 3)
    before, after = (ilod.Detector.open(x.path)([image])[0] for x in (model, out))
    assert len(before) and torch.equal(before.scores, after.scores)
    assert out.method_memory.read_bytes() == model.method_memory.read_bytes()


def test_nothing_is_written_over_and_a_refusal_leaves_nothing(model, tmp_path):
    weights = model.weights.read_bytes()
    for out, remove, cause in [
        (model.path, ["star"], "already holds other files"),
        (tmp_path / "out", ["sun"], "no class 'sun'"),
        (tmp_path / "out", "star", "lists of names"),
    ]:
        with pytest.raises(ilod.InputError, match=cause):
            ilod.edit(model.path, out, remove=remove)
    assert model.weights.read_bytes() == weights and not (tmp_path / "out").exists()
