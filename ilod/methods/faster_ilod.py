"""Faster ILOD (Peng, Zhao and Lovell, 2020), and the baseline that its paper starts from."""

from detectron2.config import CfgNode
from torch import Tensor

from ..losses import feature_distillation, roi_distillation, rpn_distillation
from ..modeling.sampling import draw
from ..modeling.step import Step
from .base import Method, register_method

__all__ = ["ILOD", "FasterILOD"]


@register_method("faster_ilod")
class FasterILOD(Method):
    """Faster R-CNN's losses plus distillation of the features, the RPN and the box head."""

    capturable = True
    compare_regions = staticmethod(roi_distillation)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.settings = cfg.ILOD.DISTILL
        self.feature_weight = self.settings.FEATURE_WEIGHT
        self.rpn_weight = self.settings.RPN_WEIGHT
        self.roi_weight = self.settings.ROI_WEIGHT

    def losses(self, step: Step) -> dict[str, Tensor]:
        terms = {
            "loss_distill_feature": (self.feature_weight, self.feature_term),
            "loss_distill_rpn": (self.rpn_weight, self.rpn_term),
            "loss_distill_roi": (self.roi_weight, self.roi_term),
        }
        distilled = {name: weight * term(step) for name, (weight, term) in terms.items() if weight}
        return self.detection_losses(step) | distilled

    def detection_losses(self, step: Step) -> dict[str, Tensor]:
        return step.detection_losses()

    def feature_term(self, step: Step) -> Tensor:
        maps = step.teacher.features, step.student.features, step.student.feature_masks
        return feature_distillation(*(list(by_name.values()) for by_name in maps))

    def rpn_term(self, step: Step) -> Tensor:
        teacher, student = step.teacher, step.student
        outputs = teacher.objectness, teacher.deltas, student.objectness, student.deltas
        return rpn_distillation(*outputs, student.anchor_masks, self.settings.RPN_THRESHOLD)

    def roi_term(self, step: Step) -> Tensor:
        best = step.teacher.proposals(count=self.settings.ROI_CANDIDATES)
        boxes, valid = draw(best, self.settings.ROI_SAMPLES)
        old, new = step.teacher.classify(boxes), step.classify_also(boxes)
        return self.compare_regions(old.logits, old.deltas, new.logits, new.deltas, valid)


@register_method("ilod")
class ILOD(FasterILOD):
    """The paper's "ILOD applied to Faster RCNN": the box head's term alone."""

    capturable = True

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.feature_weight = self.rpn_weight = 0.0
