import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

import tiny
from ilod.config.keys import changed
from ilod.modeling.batch import CROWD, PADDING, Targets
from ilod.modeling.boxes import encode

FINE = 16 * 16  # The anchors of the first level. The second has 8 * 8.


@pytest.fixture(scope="module")
def rpn():
    return tiny.stock(tiny.config("vit")).proposal_generator


def losses(rpn, boxes, classes, logit=0.0, exact=False, teacher=None):
    """Return the losses on a 128x128 image, and the gradient of its anchors' logits."""
    anchors = [x.tensor for x in rpn.anchor_generator([torch.empty(0, n, n) for n in (16, 8)])]
    every, boxes = torch.cat(anchors), torch.tensor([boxes], dtype=torch.float32)
    logits = torch.full((1, len(every)), logit, requires_grad=True)
    deltas = encode(every, boxes[:, :1], rpn.box2box_transform) * exact
    valid = torch.ones_like(logits, dtype=torch.bool)
    teacher = teacher and (torch.full_like(logits, teacher), deltas)
    targets = Targets(boxes, torch.tensor([classes]))
    found = rpn.batched_losses(anchors, logits, deltas, targets, valid, teacher)
    return found, torch.autograd.grad(found["loss_rpn_cls"], logits)[0][0]


@pytest.mark.parametrize(("side", "is_fine"), [(40, True), (100, False)])
def test_a_box_trains_the_nine_anchors_at_its_centre_on_its_own_level(rpn, side, is_fine):
    stride, count, first = (8, 16, 0) if is_fine else (16, 8, FINE)
    centre = 3.5 * stride
    box = [centre - side / 2] * 2 + [centre + side / 2] * 2
    found, gradient = losses(rpn, [box], [0], exact=True)
    expected = [first + count * y + x for y in (2, 3, 4) for x in (2, 3, 4)]
    assert (gradient < 0).nonzero()[:, 0].tolist() == expected
    assert found["loss_rpn_loc"] == pytest.approx(0, abs=1e-5)
    # Every anchor says a half, and so is wrong by a half.
    each = F.softplus(torch.tensor(0.0)).item() / 4
    assert found["loss_rpn_cls"].item() == pytest.approx(len(gradient) * each / 9, rel=1e-4)


def test_a_box_between_the_cells_still_gets_an_anchor(rpn):
    _, gradient = losses(rpn, [[13, 13, 15, 15]], [0], logit=-5.0)
    assert (gradient < 0).nonzero()[:, 0].tolist() == [17]


def test_a_crowd_is_ignored_and_padding_is_background(rpn):
    found, gradient = losses(rpn, [[0, 0, 16, 16], [40, 40, 90, 90]], [CROWD, PADDING])
    assert (gradient == 0).nonzero()[:, 0].tolist() == [0, 1, 16, 17, FINE]
    assert (gradient >= 0).all()
    assert found["loss_rpn_loc"] == 0


def test_a_teacher_labels_the_other_anchors(rpn):
    _, gradient = losses(rpn, [[8, 8, 48, 48]], [0], logit=1.0, exact=True, teacher=1.0)
    assert (gradient < 0).sum() == gradient.count_nonzero() == 9


def test_a_stock_detector_trains_it_alike(tmp_path):
    cfg = tiny.config("vit", {"ILOD.METHOD": "finetune"})
    ours = build_model(changed(cfg, {"MODEL.WEIGHTS": tiny.checkpoint(tmp_path, cfg)}))
    inputs = tiny.batch(sizes=[(96, 128)] * 2, counts=(3, 0), classes=(0, 3))
    with EventStorage():
        found, expected = ours(inputs), tiny.stock(cfg)(inputs)
    for name in "loss_rpn_cls", "loss_rpn_loc":
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=0)
