"""Label completion: the teacher supplies the labels that the new data leaves out.

Every object of a new class is labelled, so any other region is an old class or background, and the
teacher knows which. Old classes that the new images lack are rehearsed from their prototypes,
if the teacher's folder has any.
"""

import math
from typing import Self

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor

from ..losses import embedding_distillation, teacher_cross_entropy, weighted_box_distillation
from ..modeling.batch import PADDING, Targets
from ..modeling.boxes import pairwise_iou
from ..modeling.iteration import Iteration
from ..modeling.method import register_method
from ..modeling.network import ModelOutputs
from .faster_ilod import FasterILOD
from .prototypes import Prototypes

__all__ = ["Completion"]


@register_method("completion")
class Completion(FasterILOD):
    """Label completion, with the settings of ILOD.COMPLETION and ILOD.DISTILL.

    It keeps Faster ILOD's feature and RPN terms, and replaces its box-head losses.
    """

    capturable = True
    means: Tensor | None  # Of the old classes' prototypes.
    spreads: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.completion, self.roi_weight = cfg.ILOD.COMPLETION, 0.0
        self.feature_weight *= self.completion.DISTILL_FEATURES
        self.register_buffer("means", None, persistent=False)
        self.register_buffer("spreads", None, persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        """Build the method, with the prototypes that the teacher's folder holds."""
        method = super().from_config(cfg)
        if method.settings.REHEARSAL_WEIGHT and (prototypes := Prototypes.of(cfg.MODEL.WEIGHTS)):
            method.means, method.spreads = prototypes.means, prototypes.spreads
        return method

    @torch.no_grad()
    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """Start each new class as a rare kind of background, so that the old detections stand."""
        old = student.num_old_classes
        for predictor in student.roi_heads.modules():
            if isinstance(predictor, FastRCNNOutputLayers):
                scores, boxes = predictor.cls_score, predictor.bbox_pred
                scores.weight[old:-1] = scores.weight[-1] + 0.1 * scores.weight[old:-1]
                scores.bias[old:-1] = scores.bias[-1] + math.log(self.completion.NEW_CLASS_PRIOR)
                for rows in boxes.weight, boxes.bias:
                    by_class = rows.unflatten(0, (-1, 4))
                    by_class[old:] = by_class[:old].mean(0)

    def targets(self, labelled: Targets, teacher: ModelOutputs | None) -> Targets:
        """Add the teacher's detections, as objects for the RPN and for the sampling of regions."""
        assert teacher is not None
        own = self.completion
        found = teacher.detect(self.candidates(teacher), own.SCORE, own.NMS_IOU, own.MAX_OBJECTS)
        overlap = pairwise_iou(found.boxes, labelled.boxes) * (labelled.classes >= 0)[:, None]
        empty = (found.boxes[..., 2:] <= found.boxes[..., :2]).any(-1)
        classes = found.classes.masked_fill(
            (overlap.amax(2) > own.SAME_OBJECT_IOU) | empty, PADDING
        )
        return Targets(
            torch.cat([labelled.boxes, found.boxes], 1), torch.cat([labelled.classes, classes], 1)
        )

    def box_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Train regions near a ground-truth box on its label, and all others on the teacher."""
        regions, student = iteration.samples.regions, iteration.predictions
        teacher = iteration.teacher.classify(regions.boxes, iteration.stage)
        is_real = regions.target < iteration.student.batch.classes.shape[1]
        labelled = is_real & (regions.iou >= self.completion.LABELLED_IOU)
        soft = teacher_cross_entropy(teacher.logits, student.logits)
        boxes = weighted_box_distillation(teacher.logits, teacher.deltas, student.deltas)
        drift = iteration.region_mean(
            embedding_distillation(teacher.embedding, student.embedding) * ~labelled
        )
        losses = iteration.box_losses(
            torch.where(labelled, iteration.cross_entropy, soft), regress=labelled
        )
        losses["loss_distill_box"] = iteration.region_mean(boxes * ~labelled)
        losses["loss_distill_embedding"] = self.settings.EMBEDDING_WEIGHT * drift
        if self.means is not None:
            losses["loss_rehearsal"] = self.settings.REHEARSAL_WEIGHT * self.rehearse(
                iteration, self.means
            )
        return losses

    def rehearse(self, iteration: Iteration, means: Tensor) -> Tensor:
        """Return the student's cross-entropy with the teacher, on noisy prototypes.

        Args:
            iteration: gives both box heads.
            means: the (M, C, P, P) prototypes of the old classes.
        """
        old, new = (
            x.network.box_heads[iteration.stage] for x in (iteration.teacher, iteration.student)
        )
        count = self.completion.REHEARSED * len(iteration.labels)
        drawn = torch.randint(len(means), (count,), device=means.device)
        pooled = means[drawn].float()
        pooled += self.spreads[drawn, :, None, None] * torch.randn_like(pooled)
        pooled = F.interpolate(pooled, new.pooler.size)
        pooled = pooled.to(
            iteration.student.network.kernels.dtype, memory_format=torch.channels_last
        )
        return teacher_cross_entropy(old.logits(pooled), new.logits(pooled)).mean()
