import numpy as np

from ilod.evaluation.breakdown import error_breakdown
from ilod.evaluation.detections import Detections, GroundTruth


def boxes(lefts):
    return np.array([[left, 0, left + 20, 20] for left in lefts], dtype=float)


def test_each_kind_of_error():
    # One object of the old class 0, five of the new class 1, and one of the new class 2.
    classes, none = np.array([0, 1, 1, 1, 1, 1, 2]), np.zeros(7, dtype=bool)
    ground_truth = GroundTruth(np.zeros(7, int), classes, boxes(range(0, 700, 100)), none, none)
    # Class 1: a hit, a near miss, on the old object, on the other new one, on nothing, and a
    # sixth detection, which is beyond its five best.
    lefts = [100, 212, 0, 600, 900, 300]
    detections = Detections(
        np.zeros(6, int), np.ones(6, int), boxes(lefts), np.linspace(0.9, 0.4, 6)
    )
    errors = error_breakdown(detections, ground_truth, np.arange(7) == 4, num_old=1)
    assert {kind: round(share * 6 / 100) for kind, share in errors["new"].items()} == {
        "found": 1,
        "wrong_class": 1,
        "missed_by_rpn": 1,
        "missed_by_head": 3,
        "badly_placed": 1,
        "confused_with_old": 1,
        "confused_with_new": 1,
        "on_background": 1,
    }
    assert {kind for kind, share in errors["old"].items() if share} == {"wrong_class"}
    assert error_breakdown(detections, ground_truth[:0], none[:0], 1) == {}


def test_a_confident_detection_of_an_unlabelled_class_is_a_wrong_class():
    none = np.zeros(2, bool)
    ground_truth = GroundTruth(np.zeros(2, int), np.ones(2, int), boxes([0, 100]), none, none)
    detections = Detections(*np.zeros((2, 2), int), boxes([0, 100]), np.array([0.9, 0.1]))
    errors = error_breakdown(detections, ground_truth, none, num_old=1)["new"]
    assert (errors["wrong_class"], errors["missed_by_head"]) == (50, 50)
