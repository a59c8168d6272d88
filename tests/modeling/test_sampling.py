import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import pairwise_iou

import tiny
from ilod import InputError
from ilod.data.images import resized_shape
from ilod.modeling.batch import CROWD, PADDING, BatchSpec, Canvases, Targets, collate
from ilod.modeling.network import Regions
from ilod.modeling.sampling import draw, match, sample

CPU = torch.device("cpu")
RPN_MATCHER = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True)


@pytest.mark.parametrize("canvases", [None, Canvases(96, 128)])
def test_every_box_of_a_crowded_image_is_matched_as_by_detectron2(canvases):
    inputs = tiny.batch(counts=(300, 2))
    batch = collate(inputs, CPU, BatchSpec(5, 0, canvases=canvases))
    assert (batch.classes >= 0).sum(1).tolist() == [300, 2]
    candidates = tiny.batch(counts=(900, 1), seed=1)[0]["instances"].gt_boxes
    found = match(candidates.tensor[None], batch.targets, RPN_MATCHER)
    for row, item in enumerate(inputs):
        target, labels = RPN_MATCHER(pairwise_iou(item["instances"].gt_boxes, candidates))
        assert torch.equal(found.target[row], target)
        assert torch.equal(found.positive[row], labels == 1)
        assert torch.equal(found.negative[row], labels == 0)


def test_a_box_that_overlaps_nothing_makes_nothing_positive():
    targets = Targets(torch.tensor([[[500.0, 500, 510, 510]]]), torch.tensor([[0]]))
    assert match(torch.tensor([[[0.0, 0, 9, 9]]]), targets, RPN_MATCHER).negative.all()


def test_a_crowd_is_neither_object_nor_background():
    boxes = torch.tensor([[[0.0, 0, 100, 100], [10, 10, 30, 30], [0, 0, 0, 0]]])
    targets = Targets(boxes, torch.tensor([[CROWD, 1, PADDING]]))
    candidates = torch.tensor(
        [[[0.0, 0, 100, 100], [60, 60, 80, 80], [10, 10, 30, 30], [90, 0, 140, 50]]]
    )
    found = match(candidates, targets, RPN_MATCHER)
    assert found.positive.tolist() == [[False, False, True, False]]
    assert found.negative.tolist() == [[False, False, False, True]]


def test_no_negative_anchor_is_drawn_from_the_padding(tmp_path):
    model = tiny.student(tmp_path)
    batch = model.collate(tiny.batch([(160, 160), (48, 48)], [1, 1]))
    anchors = sample(model.runtime().outputs(batch)[0], batch.targets).anchors
    negatives = anchors.boxes[1, anchors.valid[1] & ~anchors.positive[1]]
    assert len(negatives) > 10
    assert (negatives[:, :2] + negatives[:, 2:]).max() / 2 < 48


def test_draws_are_uniform_and_pad_with_real_regions():
    torch.manual_seed(0)
    boxes = torch.arange(8.0)[None, :, None].expand(2000, -1, 4)
    valid = torch.tensor([1, 0, 1, 1, 0, 1, 0, 0], dtype=torch.bool).expand(2000, -1)
    counts = draw(Regions(boxes, valid), 2).boxes[..., 0].long().flatten().bincount(minlength=8)
    torch.testing.assert_close(counts / 2000, valid[0] * 0.5, atol=0.04, rtol=0)
    drawn = draw(Regions(boxes, valid), 6)
    assert drawn.valid.sum(1).tolist() == [4] * 2000
    assert set(drawn.boxes.unique().tolist()) == {0, 2, 3, 5}


def test_a_label_beyond_the_classes_is_refused():
    with pytest.raises(InputError, match="class 5"):
        collate(tiny.batch(classes=(5, 6)), CPU, BatchSpec(5))


def test_a_cpu_pads_to_the_batch(tmp_path):
    batch = tiny.student(tmp_path).collate(tiny.batch([(50, 70), (61, 40)], [1, 3]))
    assert batch.pixels.shape == (2, 3, 61, 70)
    assert batch.boxes.shape == (2, 3, 4)


def test_any_aspect_ratio_fits_one_of_a_few_canvases():
    canvases, used = Canvases(800, 1333), set()
    for height in range(100, 3000, 37):
        shape = resized_shape(height, 500, 800, 1333)
        canvas = canvases.fit(*shape)
        assert canvas[0] >= shape[0]
        assert canvas[1] >= shape[1]
        used.add(canvas)
    assert len(used) <= 7
    assert canvases.fit(800, 1067) == (800, 1088)
