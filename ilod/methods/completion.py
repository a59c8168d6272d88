"""Label completion: the teacher supplies the labels that the new data leaves out.

Every object of a new class is labelled, so any other region is an old class or background, and the
teacher knows which. Old classes that the new pictures lack are rehearsed from their prototypes,
if the teacher's folder has any.
"""

import math

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor

from ..losses import embedding_distillation, teacher_cross_entropy, weighted_box_distillation
from ..modeling.batch import PADDING, Targets
from ..modeling.boxes import pairwise_iou
from ..modeling.network import Outputs
from ..modeling.step import Step
from ..prototypes import Prototypes
from .base import register_method
from .faster_ilod import FasterILOD

__all__ = ["Completion"]


@register_method("completion")
class Completion(FasterILOD):
    capturable = True
    means: Tensor | None
    spreads: Tensor

    SCORE = 0.5  # The teacher's detections above this are taken for objects ...
    COUNT = 12  # ... this many in a picture at most ...
    NMS = 0.3  # ... once each ...
    SAME_OBJECT = 0.6  # ... unless they overlap a labelled box by more than this.
    NEAR = 0.3  # A region that overlaps a labelled box this much is judged by that box.
    PRIOR = 0.01  # How likely a new class starts out, beside background.
    REHEARSED = 16  # Prototypes drawn for each picture of a batch.

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.roi_weight = 0.0
        prototypes = Prototypes.of(cfg.MODEL.WEIGHTS) if self.settings.REHEARSAL_WEIGHT else None
        self.register_buffer("means", prototypes and prototypes.means, persistent=False)
        self.register_buffer("spreads", prototypes and prototypes.spreads, persistent=False)

    @torch.no_grad()
    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """New classes start as a rare kind of background, so that the old detections stand."""
        old = student.num_old_classes
        for predictor in student.roi_heads.modules():
            if isinstance(predictor, FastRCNNOutputLayers):
                scores, boxes = predictor.cls_score, predictor.bbox_pred
                scores.weight[old:-1] = scores.weight[-1] + 0.1 * scores.weight[old:-1]
                scores.bias[old:-1] = scores.bias[-1] + math.log(self.PRIOR)
                for rows in boxes.weight, boxes.bias:
                    by_class = rows.unflatten(0, (-1, 4))
                    by_class[old:] = by_class[:old].mean(0)

    def targets(self, labelled: Targets, teacher: Outputs | None) -> Targets:
        """The teacher's detections become the RPN's objects, and steer the sampling of regions."""
        assert teacher is not None
        found = teacher.detect(self.candidates(teacher), self.SCORE, self.NMS, self.COUNT)
        overlap = pairwise_iou(found.boxes, labelled.boxes) * (labelled.classes >= 0)[:, None]
        empty = (found.boxes[..., 2:] <= found.boxes[..., :2]).any(-1)
        classes = found.classes.masked_fill((overlap.amax(2) > self.SAME_OBJECT) | empty, PADDING)
        return Targets(
            torch.cat([labelled.boxes, found.boxes], 1), torch.cat([labelled.classes, classes], 1)
        )

    def box_losses(self, step: Step) -> dict[str, Tensor]:
        regions, student = step.samples.regions, step.predictions
        teacher = step.teacher.classify(regions.boxes, step.stage)
        is_real = regions.target < step.student.batch.classes.shape[1]
        labelled = is_real & (regions.iou >= self.NEAR)
        soft = teacher_cross_entropy(teacher.logits, student.logits)
        boxes = weighted_box_distillation(teacher.logits, teacher.deltas, student.deltas)
        drift = step.region_mean(
            embedding_distillation(teacher.embedding, student.embedding) * ~labelled
        )
        losses = step.box_losses(torch.where(labelled, step.cross_entropy, soft), regress=labelled)
        losses["loss_distill_box"] = step.region_mean(boxes * ~labelled)
        losses["loss_distill_embedding"] = self.settings.EMBEDDING_WEIGHT * drift
        if self.means is not None:
            losses["loss_rehearsal"] = self.settings.REHEARSAL_WEIGHT * self.rehearse(
                step, self.means
            )
        return losses

    def rehearse(self, step: Step, means: Tensor) -> Tensor:
        """On old objects' features, the student's box head should answer as the teacher's does."""
        old, new = (x.network.box_heads[step.stage] for x in (step.teacher, step.student))
        drawn = torch.randint(len(means), (self.REHEARSED * len(step.labels),), device=means.device)
        pooled = means[drawn].float()
        pooled += self.spreads[drawn, :, None, None] * torch.randn_like(pooled)
        pooled = F.interpolate(pooled, new.pooler.pooling.size)
        pooled = pooled.to(step.student.network.kernels.dtype, memory_format=torch.channels_last)
        return teacher_cross_entropy(old.logits(pooled), new.logits(pooled)).mean()
