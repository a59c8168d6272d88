"""MMA, "Modeling Missing Annotations" (Cermelli, Geraci, Fontanel and Caputo, 2022)."""

from detectron2.modeling import GeneralizedRCNN
from torch import Tensor

from ..losses import unbiased_cross_entropy, unbiased_roi_distillation
from ..modeling.step import Step
from .base import register_method
from .faster_ilod import FasterILOD

__all__ = ["MMA"]


@register_method("mma")
class MMA(FasterILOD):
    """Faster ILOD's RPN term, and box-head losses in which background may hide other classes."""

    capturable = True
    compare_regions = staticmethod(unbiased_roi_distillation)

    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        added = student.roi_heads.num_classes - student.num_old_classes
        self.roi_weight *= 1.0 if added <= 2 else 0.5 if added <= 5 else 0.1  # As published.
        self.feature_weight = 0.0

    def box_losses(self, step: Step) -> dict[str, Tensor]:
        error = unbiased_cross_entropy(
            step.predictions.logits, step.labels, step.teacher.num_classes
        )
        return step.box_losses(error)
