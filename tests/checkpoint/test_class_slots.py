import pytest
import torch

from ilod.checkpoint.class_slots import name_slots


@pytest.mark.parametrize(
    ("names", "trained", "expected"),
    [
        ("a b", [1, 1, 1, 1], ["a", "b", "unused 2", "unused 3"]),
        ("a b", [1, 1, 0], ["a", "b", "unused 2"]),
        ("a b", [0, 1, 1], ["unused 0", "a", "b"]),
        ("__background__ a b", [1, 1], ["a", "b"]),
        ("Pen pen", [0, 1], ["Pen (0)", "pen"]),
        ("a N/A b N/A", [1, 0, 1, 0], ["a", "N/A (1)", "b", "N/A"]),
        ("a b a", [1, 1, 0], ["a", "b", "a (2)"]),
    ],
)
def test_spare_and_repeated_slots(names, trained, expected):
    state = {
        "roi_heads.box_predictor.cls_score.bias": torch.zeros(len(trained) + 1),
        "roi_heads.box_predictor.bbox_pred.bias": torch.tensor(trained).repeat_interleave(4),
    }
    assert name_slots(names.split(), state, "names.txt", "model.pth") == expected
