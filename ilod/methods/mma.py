"""MMA, "Modeling Missing Annotations" (Cermelli, Geraci, Fontanel and Caputo, 2022)."""

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor

from ..losses import unbiased_cross_entropy, unbiased_roi_distillation
from ..modeling.iteration import Iteration
from ..modeling.method import register_method
from .faster_ilod import FasterILOD

__all__ = ["MMA"]


@register_method("mma")
class MMA(FasterILOD):
    """Faster ILOD's RPN term, and box-head losses in which background may hide other classes."""

    capturable = True
    compare_regions = staticmethod(unbiased_roi_distillation)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.feature_weight, self.weights = 0.0, cfg.ILOD.MMA.ROI_WEIGHTS

    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """Weight the RoI term by the number of new classes, as its authors do."""
        added = student.roi_heads.num_classes - student.num_old_classes
        self.roi_weight *= next(
            (x for most, x in self.weights if added <= most), self.weights[-1][1]
        )

    def box_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Return the box head's losses, where an old class is as right as background."""
        error = unbiased_cross_entropy(
            iteration.predictions.logits, iteration.labels, iteration.teacher.num_classes
        )
        return iteration.box_losses(error)
