"""Which detectors the batched step runs. Anything else is refused, never silently changed."""

from detectron2.config import CfgNode

from ..errors import InputError
from ..settings import lookup

__all__ = ["require_supported"]

# The step does the matching, sampling and losses itself, so other choices would be ignored.
_CHOICES = {
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN", "IncrementalRCNN"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.ANCHOR_GENERATOR.NAME": ("DefaultAnchorGenerator",),
    "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads", "StandardROIHeads"),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlignV2", "ROIAlign"),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": (False,),
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": (False,),
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": (False,),
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": ("smooth_l1",),
    "MODEL.LOAD_PROPOSALS": (False,),
    "MODEL.MASK_ON": (False,),
    "MODEL.KEYPOINT_ON": (False,),
    "ILOD.PRECISION": ("auto", "fp32", "bf16"),
    "ILOD.SOLVER.OPTIMIZER": ("sgd", "adamw"),
}


def require_supported(cfg: CfgNode) -> None:
    for key, choices in _CHOICES.items():
        if (value := lookup(cfg, key, choices[0])) not in choices:
            raise InputError(
                f"{key} is {value}, which ilod cannot honour. "
                f"It supports {' and '.join(map(str, choices))}."
            )
    if cfg.MODEL.ROI_HEADS.NAME == "Res5ROIHeads" and cfg.MODEL.RESNETS.DEPTH < 50:
        raise InputError(
            f"MODEL.RESNETS.DEPTH is {cfg.MODEL.RESNETS.DEPTH}, but Res5ROIHeads is built of the "
            "blocks of ResNet-50 and deeper. Use FPN with ResNet-18 and -34."
        )
