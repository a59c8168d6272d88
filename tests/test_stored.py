"""What earlier releases stored must open in this one. Never regenerate stored/version1."""

import json
from pathlib import Path

import numpy as np
import pytest

import ilod
from ilod.checkpoint.model_folder import ModelFolder
from ilod.methods.prototypes import Prototypes

VERSION_1 = Path(__file__).parent / "stored/version1"


def test_a_version_1_folder_detects_as_it_did():
    detector = ilod.Detector.open(
        VERSION_1, settings=["ILOD.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]
    )
    [detections] = detector([(np.arange(64 * 96 * 3) % 251).astype(np.uint8).reshape(64, 96, 3)])
    expected = json.loads((VERSION_1.parent / "version1_detection.json").read_text())
    assert detector.class_names == ["circle", "cross", "square"]
    assert [
        *detections.pred_boxes.tensor[0].tolist(),
        detections.scores[0].item(),
    ] == pytest.approx(expected, abs=1e-3)


def test_a_version_1_folder_learns_and_reports(ilod_command, scenes, tmp_path):
    ilod_command(
        "add", VERSION_1, scenes, "--classes", "star", "--iters", 1, "--out", tmp_path / "new"
    )
    new = ModelFolder(tmp_path / "new")
    assert new.steps[:-1] == ModelFolder(VERSION_1).steps
    assert Prototypes.of(str(new.weights)).classes.unique().tolist() == [0, 1, 2, 3]
    ilod_command("report", VERSION_1, "--out", tmp_path / "old.csv")
    assert "square" in (tmp_path / "old.csv").read_text()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "ilod.json").write_text('{"format_version": 3}')
    with pytest.raises(ilod.InputError, match="upgrade ilod"):
        _ = ModelFolder(tmp_path).class_names
