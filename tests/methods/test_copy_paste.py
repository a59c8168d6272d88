import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ilod.methods.copy_paste import paste_objects


def image(*boxes, **fields):
    """A black image, in which each object is painted with 100 times its class."""
    pixels = torch.zeros(3, 120, 160, dtype=torch.uint8)
    for index, (x0, y0, x1, y1) in enumerate(boxes, 1):
        pixels[:, y0:y1, x0:x1] = 100 * index
    labels = {"gt_boxes": Boxes(torch.tensor(boxes)), "gt_classes": torch.arange(len(boxes)) + 1}
    instances = Instances((120, 160), **labels)
    return {"image": pixels, "instances": instances, "crowd_boxes": torch.zeros(0, 4)} | fields


def test_boxes_follow_their_pixels_and_a_cut_neighbour_is_ignored():
    source, empty, ignored = image((40, 30, 80, 70), (80, 30, 110, 70)), image(identity="ab"), 0
    for seed in range(20):
        _, pasted = paste_objects([source, empty], 1, np.random.default_rng(seed))
        assert len(pasted["instances"]) >= 1
        assert "identity" not in pasted
        for box, index in zip(pasted["instances"].gt_boxes, pasted["instances"].gt_classes):  # noqa: B905
            rows, columns = (pasted["image"][0] == 100 * index).nonzero().T
            painted = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (painted - box).abs().max() <= 1.5 or index == 1  # Class 2 fades through 100.
            assert pasted["image"][0, int(box[1::2].mean()), int(box[::2].mean())] == 100 * index
        ignored += len(pasted["crowd_boxes"])
    assert ignored
    assert not empty["image"].any()


def test_nothing_is_hidden_or_pasted_among_other_labels():
    source, random = image((40, 30, 80, 70)), np.random.default_rng(0)
    for other in image(complete_classes=[0]), image(box_masks=None):
        assert paste_objects([source, other], 1, random)[1] is other
    for _ in range(20):
        (pasted,) = paste_objects([source], 1, random)
        assert (pasted["image"][0, 30:70, 40:80] == 100).float().mean() >= 0.75
