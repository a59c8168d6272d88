import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ilod.commands.unlabelled import estimate_unlabelled
from ilod.data import Dataset
from ilod.evaluation.detections import Detections


def test_only_confident_detections_off_the_new_objects_count():
    owl = {"bbox": [0, 0, 10, 10], "bbox_mode": 0, "category_id": 0, "difficult": 0, "iscrowd": 0}
    dataset = Dataset(
        ["owl"], [{"annotations": [owl]}, {"annotations": []}], [], "voc", Path(), None
    )
    boxes = np.array([[0, 0, 10, 9], *[[20, 20, 30, 30]] * 4], np.float32)
    scores = np.array([0.9, 0.4, 0.6, 0.7, 0.8])
    detections = Detections(np.zeros(5, int), np.array([0, 0, 0, 1, 1]), boxes, scores)
    detector = SimpleNamespace(class_names=["cat", "dog"], detect_records=lambda *_: detections)
    assert estimate_unlabelled(detector, dataset, ["owl"]) == {
        **{"images": 1, "own_objects": 1, "missing_objects": 3, "all_objects": 4},
        **{"missing_percent": 75, "old_categories": 2, "per_class": {"dog": 2, "cat": 1}},
    }


def test_new_classes_are_those_that_the_model_lacks(ilod_command, scenes, stock_model):
    summary = json.loads(ilod_command("inspect", scenes, "--model", *stock_model, "--json").out)
    assert set(summary["new"]) == set(summary["classes"]) - {"circle", "square"}
    assert summary["estimated"]["own_objects"] == summary["own_objects"]


def test_a_checkpoint_has_one_step(ilod_command, stock_model):
    summary = json.loads(ilod_command("inspect", *stock_model, "--json").out)
    assert summary["steps"] == [{"method": "given", "new_classes": ["Circle", "SQUARE", "moon"]}]
    with pytest.raises(SystemExit, match="are for a dataset"):
        ilod_command("inspect", *stock_model, "--split", "val")


def test_plain_inspect_needs_no_torch(scenes):
    code = (
        "import sys; from ilod.cli.main import main; main(sys.argv[1:]); "
        "main(['inspect', 'tests/stored/version1']); "
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, "inspect", scenes, "--new", "circle"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], capture_output=True)
