import pytest
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou

import tiny
from ilod.commands.analyze.anchors import AnchorLabeller, totals


def record(*objects, size=(32, 64)):
    annotations = [{"category_id": i, "bbox": box, "bbox_mode": 0} for i, box in objects]
    return {"height": size[0], "width": size[1], "annotations": annotations}


def test_anchors_by_hand():
    """Twice the size, there are 4 x 8 anchors that tile the image."""
    generator = {"SIZES": [[16]], "ASPECT_RATIOS": [[1.0]], "OFFSET": 0.5}
    values = {f"MODEL.ANCHOR_GENERATOR.{key}": x for key, x in generator.items()}
    values |= {"INPUT.MAX_SIZE_TRAIN": 128, "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 8}
    labeller = AnchorLabeller(tiny.config(values=values), num_old=1)
    # The second old object is best covered by one anchor, and by the next at IoU 0.375.
    image = record((1, [0, 0, 8, 8]), (0, [16, 0, 24, 8]), (0, [32, 8, 46, 16]))
    counts = labeller.count(image)
    assert counts == {
        **{"anchors": 32, "positives": 1, "negatives": 31},
        **{"positives_if_all_labelled": 3, "negatives_if_all_labelled": 28},
        **{"negatives_on_old_objects": 3, "false_negatives": 2},
        "sampled_negatives": pytest.approx(7),
        "sampled_false_negatives": pytest.approx(2 * 7 / 31),
    }
    labels = labeller(image)
    assert labels.boxes[labels.false_negative].tolist() == [[16, 0, 24, 8], [32, 8, 40, 16]]
    summed = totals([counts, labeller.count(record((1, [0, 0, 8, 8])))])
    assert summed["false_negative_percent"] == pytest.approx(100 * 2 / 62)
    assert summed["images_with_false_negatives"] == 1


def test_labels_are_detectron2s():
    boxes = [[3.0, 5, 41, 52], [50, 9, 90, 44]]
    labels = AnchorLabeller(tiny.config("fpn"), 1)(record(*enumerate(boxes), size=(64, 96)))
    matcher = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True)
    full, new = (
        matcher(pairwise_iou(Boxes(x), Boxes(labels.boxes)))[1] for x in (boxes, boxes[1:])
    )
    assert labels.false_negative.any() and labels.false_negative.equal((full == 1) & (new == 0))
