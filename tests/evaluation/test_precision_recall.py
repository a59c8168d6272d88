from statistics import fmean

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances

from ilod.evaluation.coco import IncrementalCOCOEvaluator
from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.matching import Matching
from ilod.evaluation.precision_recall import with_precision_recall


def squares(lefts):
    return np.array([[x, 0, x + 20, 20] for x in lefts], float).reshape(-1, 4)


def scores_of(objects, detections, thresholds, difficult=()):
    """Objects are (class, left), and detections (class, left, score), all in one image."""
    classes, lefts = np.array(objects).T
    flags = np.isin(lefts, difficult), np.zeros(len(lefts), bool)
    ground_truth = GroundTruth(np.zeros(len(lefts), int), classes, squares(lefts), *flags)
    classes, lefts, scores = np.array(detections).T
    found = Detections(np.zeros(len(lefts), int), classes.astype(int), squares(lefts), scores)
    blank = {"per_class": {name: {} for name in "abc"}}
    return with_precision_recall(blank, Matching.of(found, ground_truth), thresholds)


def test_rates_and_confusion_at_each_classs_own_threshold():
    objects = [(0, 0), (0, 100), (0, 200), (0, 300), (1, 400), (1, 500), (0, 600)]
    detections = [
        *[(0, 0, 0.9), (0, 2, 0.8), (0, 100, 0.3), (0, 200, 0.1)],  # A hit, its double, two hits.
        (0, 600, 0.9),  # On a difficult object.
        *[(1, 300, 0.9), (1, 400, 0.6), (1, 500, 0.4)],  # On an a, then two hits.
        *[(2, 200, 0.7), (2, 900, 0.9)],  # A class with no labels, on an a and on nothing.
    ]
    scores = scores_of(objects, detections, {"a": 0.2}, difficult=[600])
    a, b, c = scores["per_class"].values()
    assert [a[key] for key in ("threshold", "found", "false", "recall")] == [0.2, 2, 1, 50]
    assert (a["precision"], a["F1"]) == pytest.approx((200 / 3, 400 / 7))
    assert [b[key] for key in ("threshold", "precision", "recall", "F1")] == [0.5, 50, 50, 50]
    assert (c["precision"], scores["F1"]) == (None, pytest.approx((400 / 7 + 50) / 2))
    assert scores["confusion"]["counts"] == [[2, 1, 1, 0], [0, 1, 0, 1], [0] * 4, [1, 0, 0, 0]]
    assert scores["pr_curves"]["a"] == [100] * 26 + [75] * 50 + [0] * 25


@pytest.mark.parametrize(
    ("detections", "threshold", "f1"),
    [
        ([(0, 0.9), (100, 0.3), (900, 0.1)], 0.2, 100),
        ([(0, 0.9), (100, 0.35)], 0.2, 100),  # Midway to the lowest score that is measured.
        ([(0, 0.9), (100, 0.5), *[(x, 0.5) for x in (700, 800, 900)]], 0.7, 200 / 3),  # A tie.
        ([(0, 0.9999), (100, 0.9998), (900, 0.9996)], 0.9997, 100),
        ([(900, 0.9)], None, 0),
    ],
)
def test_the_best_threshold(detections, threshold, f1):
    objects, detections = [(0, 0), (0, 100)], [(0, *x) for x in detections]
    best = scores_of(objects, detections, {})["per_class"]["a"]
    assert (best["best_threshold"], best["best_F1"]) == pytest.approx((threshold, f1))
    deployed = scores_of(objects, detections, {"a": best["best_threshold"] or 0})
    assert deployed["per_class"]["a"]["F1"] == pytest.approx(f1)


def test_the_curves_give_cocos_ap_in_crowded_images():
    random = np.random.default_rng(0)
    records = []
    for index in range(8):
        rows = zip(
            squares(random.integers(0, 80, 12)).tolist(), random.integers(0, 2, 12), strict=True
        )
        boxes = [{"bbox": box, "bbox_mode": 0, "category_id": int(k)} for box, k in rows]
        records.append({"image_id": index, "annotations": boxes})
    evaluator = IncrementalCOCOEvaluator(records, ["a", "b"], None)
    for record in records:
        instances = Instances(
            (20, 100),
            pred_boxes=Boxes(torch.tensor(squares(random.integers(0, 80, 20)))),
            pred_classes=torch.tensor(random.integers(0, 2, 20)),
            scores=torch.tensor(random.random(20)),
        )
        evaluator.process([record], [{"instances": instances}])
    expected = evaluator.evaluate()["class_AP50"]
    matching = Matching.of(evaluator.detections, evaluator.ground_truth)
    scores = with_precision_recall({"per_class": {"a": {}, "b": {}}}, matching, {})
    assert {k: fmean(x) for k, x in scores["pr_curves"].items()} == pytest.approx(
        expected, abs=0.05
    )
    assert np.sum(scores["confusion"]["counts"][:2]) == 8 * 12
