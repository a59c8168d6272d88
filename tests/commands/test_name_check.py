from box_rows import rows
from ilod.commands.name_check import name_warnings
from ilod.evaluation.detections import Detections, GroundTruth


def test_names_that_may_mean_something_else_are_questioned():
    names = ["mouse", "car", "automobile", "kite"]
    ground_truth = rows(
        GroundTruth,
        *((category, 20 * (3 * category + i), 0) for category in range(4) for i in range(3)),
    )
    detections = rows(Detections, *((1, 20 * i, 0.9) for i in range(3, 9)))
    first, second = name_warnings(detections, ground_truth, names, 2)
    assert "finds only 0 of the 3" in first
    assert "--rename 'mouse=my mouse'" in first
    assert "--rename automobile=car" in second
