"""Faster ILOD (Peng, Zhao and Lovell, 2020), and the baseline that its paper starts from."""

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..losses import (
    feature_distillation,
    keypoint_distillation,
    mask_distillation,
    roi_distillation,
    rpn_distillation,
)
from ..modeling.network import Outputs, Regions
from ..modeling.sampling import draw
from ..modeling.step import Step
from .base import Method, register_method

__all__ = ["ILOD", "FasterILOD"]


@register_method("faster_ilod")
class FasterILOD(Method):
    """Faster R-CNN's losses plus distillation of the features, the RPN and the box head."""

    capturable = True
    compare_regions = staticmethod(roi_distillation)

    SHAPE_REGIONS = 8

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.settings = cfg.ILOD.DISTILL
        self.feature_weight = self.settings.FEATURE_WEIGHT
        self.rpn_weight = self.settings.RPN_WEIGHT
        self.roi_weight = self.settings.ROI_WEIGHT

    def losses(self, step: Step) -> dict[str, Tensor]:
        terms = {
            "loss_distill_feature": (self.feature_weight, self.feature_term),
            "loss_distill_rpn": (self.rpn_weight if step.student.objectness else 0, self.rpn_term),
            "loss_distill_roi": (self.roi_weight, self.roi_term),
            "loss_distill_shape": (
                self.settings.SHAPE_WEIGHT if step.shapes else 0,
                self.shape_term,
            ),
        }
        distilled = {name: weight * term(step) for name, (weight, term) in terms.items() if weight}
        return step.detection_losses(self.box_losses) | distilled

    def box_losses(self, step: Step) -> dict[str, Tensor]:
        return step.box_losses()

    def feature_term(self, step: Step) -> Tensor:
        maps = step.teacher.features, step.student.features, step.student.feature_masks
        return feature_distillation(*(list(by_name.values()) for by_name in maps))

    def rpn_term(self, step: Step) -> Tensor:
        teacher, student = step.teacher, step.student
        outputs = teacher.objectness, teacher.deltas, student.objectness, student.deltas
        return rpn_distillation(*outputs, student.anchor_masks, self.settings.RPN_THRESHOLD)

    def candidates(self, teacher: Outputs) -> Regions:
        return teacher.proposals(count=self.settings.ROI_CANDIDATES)

    def roi_term(self, step: Step) -> Tensor:
        """A cascade's stages are averaged, each on the boxes that the teacher gives it."""
        teacher, terms = step.teacher, []
        boxes, valid = draw(self.candidates(teacher), self.settings.ROI_SAMPLES)
        for stage in range(teacher.num_stages):
            old = teacher.classify(boxes, stage)
            new = step.student.classify(boxes, stage) if stage else step.classify_also(boxes)
            terms.append(
                self.compare_regions(old.logits, old.deltas, new.logits, new.deltas, valid)
            )
            if stage + 1 < teacher.num_stages:
                boxes = teacher.refine(boxes, old.deltas, stage)
        return torch.stack(terms).mean()

    def shape_term(self, step: Step) -> Tensor:
        """Old masks and keypoints, on the regions that train them and on the teacher's best."""
        best = step.teacher.proposals(count=self.SHAPE_REGIONS)
        boxes = torch.cat([step.foreground.boxes, best.boxes], 1)
        valid = torch.cat([step.foreground.valid, best.valid], 1)
        old, new = step.teacher.shapes(boxes), step.student.shapes(best.boxes)
        compare = {"mask": mask_distillation, "keypoint": keypoint_distillation}
        terms = [compare[x](old[x], torch.cat([step.shapes[x], new[x]], 1), valid) for x in old]
        return torch.stack(terms).sum()


@register_method("ilod")
class ILOD(FasterILOD):
    """The paper's "ILOD applied to Faster RCNN": the box head's term alone."""

    capturable = True

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.feature_weight = self.rpn_weight = 0.0
