"""What earlier releases stored must open in this one. Never regenerate a folder in stored/."""

import json
from pathlib import Path

import numpy as np
import pytest

import ilod
from ilod.checkpoint.model_folder import ModelFolder
from ilod.data.seen import seen_by
from ilod.methods.prototypes import Prototypes

STORED = Path(__file__).parent / "stored"
CLASSES = {
    "version1": ["circle", "cross", "square"],
    "version2": ["circle", "cross", "square", "star"],
}


@pytest.mark.parametrize("version", CLASSES)
def test_a_stored_folder_detects_as_it_did(version):
    detector = ilod.Detector.open(
        STORED / version, settings=["ILOD.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]
    )
    [detections] = detector([(np.arange(64 * 96 * 3) % 251).astype(np.uint8).reshape(64, 96, 3)])
    expected = json.loads((STORED / f"{version}_detection.json").read_text())
    assert detector.class_names == CLASSES[version]
    assert [
        *detections.pred_boxes.tensor[0].tolist(),
        detections.scores[0].item(),
    ] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("version", "added"), [("version1", "star"), ("version2", "triangle")])
def test_a_stored_folder_learns_and_reports(ilod_command, scenes, tmp_path, version, added):
    old, count = STORED / version, len(CLASSES[version])
    ilod_command("add", old, scenes, "--classes", added, "--iters", 8, "--out", tmp_path / "new")
    new = ModelFolder(tmp_path / "new")
    assert new.steps[:-1] == ModelFolder(old).steps
    assert Prototypes.of(str(new.weights)).classes.unique().tolist() == [*range(count + 1)]
    ilod_command("report", old, "--out", tmp_path / "old.csv")
    assert "square" in (tmp_path / "old.csv").read_text()


def test_a_version_2_folder_remembers_its_images():
    assert len(seen_by(str(ModelFolder(STORED / "version2").weights)).hashes) > 20


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "ilod.json").write_text('{"format_version": 3}')
    with pytest.raises(ilod.InputError, match="upgrade ilod"):
        _ = ModelFolder(tmp_path).class_names
