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
from ..modeling.iteration import Iteration
from ..modeling.method import Method, register_method
from ..modeling.network import ModelOutputs, Regions
from ..modeling.sampling import draw

__all__ = ["ILOD", "FasterILOD"]


@register_method("faster_ilod")
class FasterILOD(Method):
    """Faster R-CNN's losses plus distillation of the features, the RPN and the box head.

    Their weighted sum is the paper's total loss, equation 4. A model's mask and keypoint heads,
    which the paper does not have, are distilled too. The settings are those of ILOD.DISTILL.
    """

    capturable = True
    compare_regions = staticmethod(roi_distillation)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.settings = cfg.ILOD.DISTILL
        self.feature_weight = self.settings.FEATURE_WEIGHT
        self.rpn_weight = self.settings.RPN_WEIGHT
        self.roi_weight = self.settings.ROI_WEIGHT

    def losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Return the detector's own losses, and each distillation term whose weight is not 0."""
        has_rpn, has_instance_heads = iteration.student.objectness, iteration.instance_logits
        terms = [
            ("feature", self.feature_weight, self.feature_term),
            ("rpn", self.rpn_weight if has_rpn else 0, self.rpn_term),
            ("roi", self.roi_weight, self.roi_term),
            (
                "instance",
                self.settings.SHAPE_WEIGHT if has_instance_heads else 0,
                self.instance_term,
            ),
        ]
        distilled = {
            f"loss_distill_{x}": weight * term(iteration) for x, weight, term in terms if weight
        }
        return iteration.detection_losses(self.box_losses, self.rpn_losses) | distilled

    def rpn_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Return the RPN's own losses."""
        return iteration.rpn_losses()

    def box_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Return the box head's losses on the sampled regions, at one stage of a cascade."""
        return iteration.box_losses()

    def feature_term(self, iteration: Iteration) -> Tensor:
        """Return equation 1, on the backbone's feature maps."""
        student = iteration.student
        maps = iteration.teacher.features, student.features, student.feature_masks
        return feature_distillation(*(list(by_name.values()) for by_name in maps))

    def rpn_term(self, iteration: Iteration) -> Tensor:
        """Return equation 2, on all the anchors."""
        teacher, student = iteration.teacher, iteration.student
        outputs = teacher.objectness, teacher.deltas, student.objectness, student.deltas
        return rpn_distillation(*outputs, student.anchor_masks, self.settings.RPN_THRESHOLD)

    def candidates(self, teacher: ModelOutputs) -> Regions:
        """Return the regions that `roi_term` draws from: the teacher's best proposals."""
        return teacher.proposals(count=self.settings.ROI_CANDIDATES)

    def roi_term(self, iteration: Iteration) -> Tensor:
        """Return equation 3. A cascade's stages are averaged, each on the teacher's boxes."""
        teacher, student, terms = iteration.teacher, iteration.student, []
        boxes, valid = draw(self.candidates(teacher), self.settings.ROI_SAMPLES)
        for stage in range(teacher.num_stages):
            old = teacher.classify(boxes, stage)
            new = student.classify(boxes, stage) if stage else iteration.classify_also(boxes)
            terms.append(
                self.compare_regions(old.logits, old.deltas, new.logits, new.deltas, valid)
            )
            if stage + 1 < teacher.num_stages:
                boxes = teacher.refine(boxes, old.deltas, stage)
        return torch.stack(terms).mean()

    def instance_term(self, iteration: Iteration) -> Tensor:
        """Return the drift of old masks and keypoints, on sampled regions and on proposals."""
        best = iteration.teacher.proposals(count=self.settings.SHAPE_REGIONS)
        boxes = torch.cat([iteration.foreground.boxes, best.boxes], 1)
        valid = torch.cat([iteration.foreground.valid, best.valid], 1)
        old = iteration.teacher.instance_logits(boxes)
        new = iteration.instance_logits, iteration.student.instance_logits(best.boxes)
        compare = {"mask": mask_distillation, "keypoint": keypoint_distillation}
        terms = [compare[x](old[x], torch.cat([new[0][x], new[1][x]], 1), valid) for x in old]
        return torch.stack(terms).sum()


@register_method("ilod")
class ILOD(FasterILOD):
    """The paper's "ILOD applied to Faster RCNN", which distils the box head alone."""

    capturable = True

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.feature_weight = self.rpn_weight = 0.0
