import numpy as np
import pytest

from box_rows import rows
from ilod.commands.gates import retention_shortfalls
from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.retention import Comparison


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
    assert not retention_shortfalls(retention, 50)
    assert retention_shortfalls(retention, 51) == ["50.0% overall"]
    retention["per_class"]["b"]["detections"] = 10
    assert retention_shortfalls(retention, 50) == ["0.0% of 'b'"]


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


def test_both_models_false_detections_are_counted_where_a_class_is_complete():
    before = rows(Detections, (0, 0, 0.9), (0, 20, 0.9), (0, 40, 0.9), (1, 60, 0.9))
    after = rows(Detections, (0, 0, 0.9), (0, 20, 0.9), (0, 40, 0.4), (1, 60, 0.9))
    comparison = Comparison.of(
        before, after, rows(GroundTruth, (0, 0, 0)), np.array([[1, 0]], bool)
    )
    assert comparison.retention(["a", "b"], 1)["refuted"] == {"a": [2, 1]}


def test_false_boxes_of_a_new_class_on_old_images_count():
    old = [(0, 20 * i, 0.9) for i in range(53)]
    before, after = (
        rows(Detections, *old),
        rows(Detections, *old, *((1, -20 * i, 0.8) for i in range(1, 48))),
    )
    retention = Comparison.of(before, after, rows(GroundTruth), num_old=1).retention(["a"], 1)
    assert (retention["retention"], retention["added"]) == (53, 47)
    assert retention_shortfalls(retention, 90) == ["53.0% overall"]
    # In an image of the new class, they count against its AP instead.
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
