"""Detectors other than plain Faster R-CNN."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.utils.events import EventStorage

import tiny
from architectures import ARCHITECTURES, inputs, student
from ilod import InputError
from ilod.checkpoint.model_files import find_model
from ilod.config.keys import changed
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.modeling.kernels.checks import relative_error
from ilod.modeling.sampling import sample
from tiny import Syncs, replay_samples


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_grown_model_starts_as_its_teacher(tmp_path, name):
    model = student(tmp_path, name)
    batch = model.collate(inputs())
    new, old = model.runtime().outputs(batch)
    for stage in range(old.num_stages):
        ours, theirs = (x.classify(batch.boxes, stage) for x in (new, old))
        found = ours.logits[..., [0, 1, 2, 5]], ours.deltas[..., : theirs.deltas.shape[-1]]
        torch.testing.assert_close(found, theirs[:2], atol=1e-5, rtol=0)
    for kind, logits in old.instance_logits(batch.boxes).items():
        found = new.instance_logits(batch.boxes)[kind][:, :, : logits.shape[2]]
        torch.testing.assert_close(found, logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["faster_ilod", "completion"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_trains_without_waiting_and_stock_detectron2_loads_the_result(
    tmp_path, name, method
):
    model = student(tmp_path, name, method)
    before, items = tiny.snapshot(model), inputs()
    update = Update(model, build_optimizer(tiny.config(), model), 1.0)
    update(items)
    with Syncs() as syncs:
        names, values = update(items)
    assert syncs.found == []
    assert values.isfinite().all()
    assert ("loss_distill_instance" in names) == ("mask" in name or name == "keypoint")
    for key, weight in model.named_parameters():
        assert not weight.requires_grad or weight.grad is not None, key
    assert not tiny.same_state(model.state_dict(), before)

    kind, values = ARCHITECTURES[name]
    stock = GeneralizedRCNN(tiny.config(kind, values | {"MODEL.ROI_HEADS.NUM_CLASSES": 5})).eval()
    stock.load_state_dict(detector_state(model), strict=True)
    with torch.no_grad():
        found, expected = (x.eval()(items)[0]["instances"] for x in (model, stock))
    assert found.get_fields().keys() == expected.get_fields().keys()
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    distances = torch.cdist(found.pred_boxes.tensor[:1], expected.pred_boxes.tensor)[0]
    # Class-agnostic boxes are the same for every class.
    best = distances.masked_fill(expected.pred_classes != found.pred_classes[0], torch.inf).argmin()
    for field in {"pred_masks", "pred_keypoints"} & found.get_fields().keys():
        assert relative_error(found.get(field)[0], expected.get(field)[best]) < 0.05


@pytest.mark.parametrize(
    "name", ["dc5", "cascade", "keypoint", "mask fpn", "mask c4", "own backbone"]
)
def test_losses_and_gradients_equal_stock_detectron2(tmp_path, monkeypatch, name):
    kind, values = ARCHITECTURES[name]
    cfg = tiny.config(kind, values | {"ILOD.METHOD": "finetune"})
    ours, stock = (
        build_model(changed(cfg, {"MODEL.WEIGHTS": tiny.checkpoint(tmp_path, cfg)})),
        tiny.stock(cfg),
    )
    items = inputs(classes=(0, 3))
    batch = ours.collate(items)
    outputs, _ = ours.runtime().outputs(batch)
    samples, proposals = sample(outputs, batch.targets), outputs.proposals(training=True)
    found = ours.losses(batch, samples)
    replay_samples(monkeypatch, samples, proposals.valid.sum(1), proposals.valid.shape[1])
    with EventStorage():
        expected = stock(items)
    # Our mask targets are resampled from a bitmap, so a few pixels on their edges differ.
    rough = "mask" in name
    torch.testing.assert_close(found, expected, rtol=0.01 if rough else 1e-4, atol=1e-6)
    for losses in found, expected:
        sum(losses.values()).backward()
    for (key, x), y in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if x.requires_grad and y.grad.norm() > 1e-6:
            assert relative_error(x.grad, y.grad) < (0.25 if rough else 2e-3), key


@pytest.mark.parametrize(("classes", "sign"), [((3, 4), -1), ((0, 1), 0)])
def test_a_box_without_a_mask_is_filled_only_for_a_new_class(tmp_path, classes, sign):
    model = student(tmp_path, "mask fpn", "finetune")
    model(tiny.batch(classes=classes))["loss_mask"].backward()
    assert model.roi_heads.mask_head.predictor.bias.grad[classes[0]].sign() == sign


def test_the_original_ilod_distils_where_background_is_least_likely(tmp_path):
    model = student(tmp_path, "fast r-cnn", "original_ilod")
    batch = model.collate(inputs())
    _, teacher = model.runtime().outputs(batch)
    every, chosen = (
        teacher.classify(boxes).logits.softmax(-1)[1, :, -1]
        for boxes in (batch.proposals, model.method.candidates(teacher).boxes)
    )
    torch.testing.assert_close(chosen, every[:20].sort().values[:12])
    losses = model.losses(batch)
    assert list(losses) == ["loss_cls", "loss_box_reg", "loss_distill_roi"]
    assert losses["loss_distill_roi"] < 1e-9  # The new classes' logits play no part in it.


def test_a_one_stage_detector_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match=r"RetinaNet.*region proposals"):
        find_model(tiny.checkpoint(tmp_path, tiny.config()), "COCO-Detection/retinanet_R_50_FPN_1x")
