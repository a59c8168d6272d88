"""The batched step beside stock Detectron2."""

from copy import deepcopy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

import tiny
from ilod.config.keys import changed
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.modeling.kernels.checks import relative_error
from ilod.modeling.sampling import sample
from tiny import Syncs, replay_samples

VARIANTS = {
    "c4": ("c4", {}),
    "c4, pooled first": ("c4", {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 2}),
    "c4, as in the model zoo": (
        "c4",
        {"MODEL.RESNETS.STRIDE_IN_1X1": True, "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 14},
    ),
    "c4, smooth and weighted": (
        "c4",
        {
            "MODEL.RPN.SMOOTH_L1_BETA": 1 / 9,
            "MODEL.RPN.LOSS_WEIGHT": 0.5,
            "MODEL.RPN.BOUNDARY_THRESH": 0,
            "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": 1.0,
            "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 2.0,
            "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign",
        },
    ),
    "fpn": ("fpn", {}),
    "fpn, plain kernels": ("fpn", {"ILOD.FAST_KERNELS": False}),
    "fpn, resnet-18": ("fpn18", {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2}),
    "fpn, group norm and agnostic boxes": (
        "fpn",
        {
            "MODEL.FPN.OUT_CHANNELS": 32,
            "MODEL.FPN.NORM": "GN",
            "MODEL.FPN.FUSE_TYPE": "avg",
            "MODEL.RPN.CONV_DIMS": [-1, -1],
            "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
        },
    ),
}


def pair(tmp_path, variant):
    kind, values = VARIANTS[variant]
    cfg = tiny.config(kind, values | {"ILOD.METHOD": "finetune"})
    ours = build_model(changed(cfg, {"MODEL.WEIGHTS": tiny.checkpoint(tmp_path, cfg)}))
    return ours, tiny.stock(cfg)


@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_and_gradients_equal_stock_detectron2(tmp_path, monkeypatch, variant):
    ours, stock = pair(tmp_path, variant)
    inputs = tiny.batch([(160, 224), (130, 170), (160, 200)], [3, 20, 0], classes=(0, 3))
    batch = ours.collate(inputs)
    outputs, _ = ours.runtime().outputs(batch)
    samples, proposals = sample(outputs, batch.targets), outputs.proposals(training=True)
    found = ours.losses(batch, samples)
    replay_samples(monkeypatch, samples, proposals.valid.sum(1), proposals.valid.shape[1])
    with EventStorage():
        expected = stock(inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)

    sum(found.values()).backward()
    sum(expected.values()).backward()
    for (name, x), y in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (x.grad is None) == (y.grad is None), name
        assert x.grad is None or relative_error(x.grad, y.grad) < 2e-3, name


@pytest.mark.parametrize("variant", VARIANTS)
def test_detections_equal_stock_detectron2(tmp_path, variant):
    ours, stock = (model.eval() for model in pair(tmp_path, variant))
    inputs = [item | {"height": 300, "width": 200} for item in tiny.batch()]
    with torch.no_grad():
        for found, expected in zip(ours(inputs), stock(inputs), strict=True):
            found, expected = found["instances"], expected["instances"]
            assert len(expected) > 5
            assert found.image_size == (300, 200)
            assert torch.equal(found.pred_classes, expected.pred_classes)
            torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
            boxes = found.pred_boxes.tensor, expected.pred_boxes.tensor
            torch.testing.assert_close(*boxes, atol=0.01, rtol=0)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("method", ["finetune", "ilod", "faster_ilod", "mma", "completion"])
@pytest.mark.parametrize("kind", ["c4", "fpn"])
def test_a_step_never_waits_for_the_device(tmp_path, kind, method, fast):
    values = {"ILOD.METHOD": method, "ILOD.FAST_KERNELS": fast}
    model = tiny.student(tmp_path, kind, values)
    update, inputs = Update(model, build_optimizer(tiny.config(), model), 1.0), tiny.batch()
    update(inputs)
    with Syncs() as syncs:
        update(inputs)
    assert syncs.total > 500
    assert syncs.found == []


def test_the_count_of_waits_finds_stock_detectron2s():
    with Syncs() as syncs, EventStorage():
        tiny.stock(tiny.config())(tiny.batch(classes=(0, 3)))
    assert len(syncs.found) > 30


def test_the_work_of_a_step_does_not_grow_with_the_batch(tmp_path):
    model, totals = tiny.student(tmp_path, "fpn"), []
    for count in 2, 2, 6:
        batch = model.collate(tiny.batch([(64, 64)] * count, [2] * count))
        with Syncs() as syncs:
            model.losses(batch)
        totals.append(syncs.total)
    assert totals[1] == totals[2]


@pytest.mark.parametrize("kind", ["c4", "fpn"])
def test_bf16_stays_close_to_fp32(tmp_path, kind):
    exact = tiny.student(tmp_path, kind)
    reduced = deepcopy(exact)
    reduced.precision = "bf16"
    batch = exact.collate(tiny.batch())
    outputs, _ = reduced.runtime().outputs(batch)
    assert {x.dtype for x in outputs.features.values()} == {torch.bfloat16}
    assert (
        outputs.objectness[0].dtype == outputs.classify(batch.boxes).logits.dtype == torch.float32
    )
    samples = sample(outputs, batch.targets)
    found, expected = (model.losses(batch, samples) for model in (reduced, exact))
    for name in "loss_cls", "loss_box_reg", "loss_rpn_cls", "loss_rpn_loc":
        assert found[name].item() == pytest.approx(expected[name].item(), rel=0.05)


def test_a_batch_without_boxes_gives_every_weight_a_finite_gradient(tmp_path):
    model = tiny.student(tmp_path, "fpn")
    sum(model(tiny.batch(counts=(0, 0))).values()).backward()
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.requires_grad)
