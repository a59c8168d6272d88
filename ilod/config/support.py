"""Which detectors the batched step runs. Anything else is refused, never silently changed."""

from detectron2.config import CfgNode

from ..errors import InputError
from .keys import lookup

__all__ = ["require_supported", "require_two_stage"]

# The step does the matching, sampling and losses itself, so other choices would be ignored.
_CHOICES = {
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN", "DenseRPN", "PrecomputedProposals"),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.ROI_HEADS.NAME": (
        "Res5ROIHeads",
        "StandardROIHeads",
        "CascadeROIHeads",
        "WhatWhereROIHeads",
    ),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlignV2", "ROIAlign"),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": (False,),
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": (False,),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": ("ROIAlignV2", "ROIAlign"),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_TYPE": ("ROIAlignV2", "ROIAlign"),
    "ILOD.PRECISION": ("auto", "fp32", "bf16"),
    "ILOD.SOLVER.OPTIMIZER": ("sgd", "adamw", "muon"),
}


def require_two_stage(architecture: str, where: str = "") -> None:
    """Refuse any meta-architecture but a generalized R-CNN. `where` begins the message."""
    if architecture not in ("GeneralizedRCNN", "IncrementalRCNN"):
        raise InputError(
            f"{where}MODEL.META_ARCHITECTURE is {architecture}, which ilod cannot teach. Its "
            "methods distil region proposals and a box head, so it needs a GeneralizedRCNN: "
            "Faster, Mask, Keypoint or Cascade R-CNN."
        )


def require_supported(cfg: CfgNode) -> None:
    """Raise an `InputError` that names the first setting that the batched step cannot honour."""
    require_two_stage(cfg.MODEL.META_ARCHITECTURE)
    for key, choices in _CHOICES.items():
        if (value := lookup(cfg, key, choices[0])) not in choices:
            raise InputError(
                f"{key} is {value}, which ilod cannot honour. "
                f"It supports {' and '.join(map(str, choices))}."
            )
    suits = cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG and not cfg.MODEL.LOAD_PROPOSALS
    if cfg.MODEL.ROI_HEADS.NAME == "WhatWhereROIHeads" and not suits:
        raise InputError(
            "WhatWhereROIHeads needs an RPN, and MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True."
        )
    if cfg.MODEL.ROI_HEADS.NAME == "Res5ROIHeads" and cfg.MODEL.RESNETS.DEPTH < 50:
        raise InputError(
            f"MODEL.RESNETS.DEPTH is {cfg.MODEL.RESNETS.DEPTH}, but Res5ROIHeads is built of the "
            "blocks of ResNet-50 and deeper. Use FPN with ResNet-18 and -34."
        )
