import math

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.evaluation import COCOEvaluator, PascalVOCDetectionEvaluator
from detectron2.structures import Boxes, Instances

from ilod.config.loading import SHIPPED, load_config
from ilod.data.catalog import register, register_builtin_splits
from ilod.data.protocol import is_ordinary
from ilod.evaluation.evaluator import IncrementalEvaluator
from ilod.evaluation.results import as_scores
from ilod.experiment.plan import plan

SPLIT = "voc_2007_test_15+5_step0"


@pytest.fixture
def voc_mini(unpacked, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(unpacked("voc-mini")))
    register_builtin_splits()
    return DatasetCatalog.get(SPLIT)


def detections(record, boxes, scores, classes):
    predicted = Instances(
        (record["height"], record["width"]),
        pred_boxes=Boxes(torch.tensor(np.array(boxes), dtype=torch.float32).view(-1, 4)),
        scores=torch.tensor(scores, dtype=torch.float32),
        pred_classes=torch.tensor(classes, dtype=torch.int64),
    )
    return [{"instances": predicted}]


def noisy(record, random):
    """Near misses, duplicates, wrong classes, and many equal scores."""
    copies = [box for box in record["annotations"] for _ in range(random.integers(4))]
    boxes = [box["bbox"] + random.normal(0, 9, 4) for box in copies]
    classes = [
        box["category_id"] if random.random() < 0.8 else random.integers(15) for box in copies
    ]
    return detections(record, boxes, random.random(len(copies)) ** 8, classes)


def score(evaluator, records, detect):
    evaluator.reset()
    for record in records:
        evaluator.process([record], detect(record))
    return evaluator.evaluate()


@pytest.mark.parametrize(
    ("eleven_point", "metrics"), [(True, ["AP", "AP50", "AP75"]), (False, ["AP50"])]
)
def test_ap_equals_detectron2s(voc_mini, eleven_point, metrics):
    stock = PascalVOCDetectionEvaluator(SPLIT)
    stock._is_2007 = eleven_point
    random = np.random.default_rng(0)
    predicted = {record["image_id"]: noisy(record, random) for record in voc_mini}
    ours = score(
        IncrementalEvaluator.of(SPLIT), voc_mini[::-1], lambda x: predicted[x["image_id"]]
    )["bbox"]
    expected = score(stock, voc_mini, lambda x: predicted[x["image_id"]])["bbox"]
    assert 10 < expected["AP50"] < 90
    for metric in metrics:
        assert ours[metric if eleven_point else "AP50_all_point"] == pytest.approx(
            expected[metric], abs=1e-9
        )


def test_detectron2s_coco_evaluator_accepts_a_split(synthetic_coco, monkeypatch, tmp_path):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(synthetic_coco))
    [split] = plan(load_config(SHIPPED / "coco/40+40.yaml"))[0].cfg.DATASETS.TEST
    assert_perfect_coco_ap(split, tmp_path)


def test_detectron2s_coco_evaluator_accepts_a_voc_split(voc_mini, tmp_path):
    assert_perfect_coco_ap(SPLIT, tmp_path)


def assert_perfect_coco_ap(split, tmp_path):
    def perfect(record):
        easy = [box for box in record["annotations"] if is_ordinary(box)]
        return detections(
            record, [x["bbox"] for x in easy], [1] * len(easy), [x["category_id"] for x in easy]
        )

    evaluator = COCOEvaluator(split, output_dir=str(tmp_path))
    assert score(evaluator, DatasetCatalog.get(split), perfect)["bbox"]["AP"] == pytest.approx(100)


def test_ap_worked_by_hand():
    def box(x, category=0, **flags):
        return {
            "bbox": [x, 0, x + 20, 20],
            "category_id": category,
            "difficult": 0,
            "iscrowd": 0,
        } | flags

    annotations = [
        box(0),
        box(30),
        box(60, difficult=1),
        box(90, iscrowd=1),
        box(0, 1),
        box(0, 2, difficult=1),
    ]
    record = {"file_name": "a.jpg", "height": 50, "width": 200, "annotations": annotations}
    register("by_hand", lambda: [record], ["a", "b", "c"], num_base_classes=1)
    # Difficult, inside the crowd, hit, duplicate, hit.
    boxes = [[60, 0, 80, 20], [92, 2, 97, 7], [0, 0, 20, 20], [0, 0, 20, 19], [30, 0, 50, 20]]
    predicted = detections(record, boxes, [0.9, 0.8, 0.7, 0.6, 0.5], [0] * 5)
    results = score(IncrementalEvaluator.of("by_hand"), [record], lambda _: predicted)
    expected = 100 * (6 + 5 * 2 / 3) / 11
    assert results["class_AP50"] == pytest.approx(
        {"a": expected, "b": 0, "c": math.nan}, nan_ok=True
    )
    assert results["class_AP50_all_point"]["a"] == pytest.approx(100 * (1 + 2 / 3) / 2)
    row = as_scores(results)
    assert [row["AP50"], row["AP50_old"], row["AP50_new"]] == pytest.approx(
        [expected / 2, expected, 0]
    )
    assert row["per_class"]["c"]["AP50"] is None
    assert score(IncrementalEvaluator.of("by_hand"), [], None)["bbox"]["AP50"] == 0
