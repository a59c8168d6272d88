"""Detectors other than plain Faster R-CNN."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, GeneralizedRCNN, build_model
from detectron2.structures import Boxes, Instances, Keypoints, PolygonMasks
from detectron2.utils.events import EventStorage

import tiny
from ilod import InputError
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.kernels.checks import relative_error
from ilod.model_files import find_model
from ilod.modeling.sampling import sample
from ilod.settings import changed
from tiny import Syncs, replay_samples


@BACKBONE_REGISTRY.register()
class Patches(Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 24, 16, 16)

    def forward(self, x):
        return {"res4": self.conv(x).tanh()}

    def output_shape(self):
        return {"res4": ShapeSpec(channels=24, stride=16)}


FLAT = {
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
}
AGNOSTIC = {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True}
MASK = {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.NUM_CONV": 1, "MODEL.ROI_MASK_HEAD.CONV_DIM": 8}
ARCHITECTURES = {
    "dc5": (
        "c4",
        FLAT
        | {"MODEL.RESNETS.RES5_DILATION": 2}
        | {
            f"MODEL.{key}": ["res5"]
            for key in ("RESNETS.OUT_FEATURES", "RPN.IN_FEATURES", "ROI_HEADS.IN_FEATURES")
        },
    ),
    "agnostic boxes": ("c4", AGNOSTIC),
    "cascade": ("fpn", AGNOSTIC | {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}),
    "cascade mask": ("fpn", AGNOSTIC | MASK | {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}),
    "mask fpn": ("fpn", MASK),
    "mask c4": ("c4", MASK | {"MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 14}),
    "agnostic mask": ("fpn", MASK | {"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True}),
    "keypoint": (
        "fpn",
        {
            "MODEL.KEYPOINT_ON": True,
            "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
            "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3,
        },
    ),
    "batch norm": ("c4", {"MODEL.RESNETS.NORM": "BN"}),
    "group norm": (
        "fpn",
        {
            "MODEL.RESNETS.NORM": "GN",
            "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
            "MODEL.RESNETS.WIDTH_PER_GROUP": 32,
            "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
        },
    ),
    "own backbone": ("c4", FLAT | {"MODEL.BACKBONE.NAME": "Patches"}),
    "fast r-cnn": (
        "c4",
        {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals", "MODEL.LOAD_PROPOSALS": True},
    ),
}


def inputs(classes=(3, 5)):
    """With triangular masks, keypoints at their corners, and proposals."""
    items = tiny.batch(classes=classes)
    for item, other in zip(items, tiny.batch(counts=(30, 20), seed=1), strict=True):
        instances, boxes = item["instances"], other["instances"].gt_boxes
        corners = instances.gt_boxes.tensor[:, [0, 1, 2, 1, 0, 3]]
        instances.gt_masks = PolygonMasks([[row.numpy()] for row in corners])
        inside = 0.9 * corners.view(-1, 3, 2) + 0.1 * instances.gt_boxes.get_centers()[:, None]
        instances.gt_keypoints = Keypoints(torch.cat([inside, torch.ones(len(inside), 3, 1)], 2))
        fields = {
            "proposal_boxes": Boxes(boxes.tensor),
            "objectness_logits": torch.zeros(len(boxes)),
        }
        item["proposals"] = Instances(instances.image_size, **fields)
    return items


def student(tmp_path, name, method="completion"):
    kind, values = ARCHITECTURES[name]
    return tiny.student(tmp_path, kind, values | {"ILOD.METHOD": method})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_grown_model_starts_as_its_teacher(tmp_path, name):
    model = student(tmp_path, name)
    batch = model.collate(inputs())
    new, old = model.runtime().outputs(batch)
    for stage in range(old.num_stages):
        ours, theirs = (x.classify(batch.boxes, stage) for x in (new, old))
        found = ours.logits[..., [0, 1, 2, 5]], ours.deltas[..., : theirs.deltas.shape[-1]]
        torch.testing.assert_close(found, theirs[:2], atol=1e-5, rtol=0)
    for kind, logits in old.shapes(batch.boxes).items():
        found = new.shapes(batch.boxes)[kind][:, :, : logits.shape[2]]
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
    assert ("loss_distill_shape" in names) == ("mask" in name or name == "keypoint")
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
    best = torch.cdist(found.pred_boxes.tensor[:1], expected.pred_boxes.tensor)[0].argmin()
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
