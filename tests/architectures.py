"""Tiny detectors other than plain Faster R-CNN, and batches that serve all of them."""

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.structures import Boxes, Instances, Keypoints, PolygonMasks

import tiny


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
    "frozen vit": ("vit", {}),
    "frozen vit mask": ("vit", MASK),
    "fast r-cnn": (
        "c4",
        {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals", "MODEL.LOAD_PROPOSALS": True},
    ),
}


def inputs(classes=(3, 5), seed=0):
    """With triangular masks, keypoints at their corners, and proposals."""
    items = tiny.batch(classes=classes, seed=seed)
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


def student(tmp_path, name, method="completion", values=()):
    kind, own = ARCHITECTURES[name]
    return tiny.student(tmp_path, kind, own | {"ILOD.METHOD": method} | dict(values))
