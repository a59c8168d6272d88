import pytest

from ilod.evaluation.recall import proposal_recall


def record(*objects, size=(32, 64)):
    annotations = [{"category_id": i, "bbox": box, "bbox_mode": 0} for i, box in objects]
    return {"height": size[0], "width": size[1], "annotations": annotations}


def test_recall():
    records = [record((0, [0, 0, 10, 10]), (0, [20, 0, 30, 10])), record((0, [0, 0, 5, 5]))]
    proposals = [[[0, 0, 10, 6]] * 100 + [[20, 0, 30, 10]], []]
    assert proposal_recall(records, proposals) == pytest.approx(
        {
            "IoU 0.5": 200 / 3,
            "IoU 0.5, best 100": 100 / 3,
            "IoU 0.7": 100 / 3,
            "IoU 0.7, best 100": 0,
        }
    )
    assert proposal_recall([record()], [[]])["IoU 0.5"] is None
