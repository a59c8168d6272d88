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

from ..losses import (
    confident_rpn_distillation,
    embedding_distillation,
    teacher_cross_entropy,
    weighted_box_distillation,
)
from ..modeling.batch import PADDING, Targets
from ..modeling.boxes import pairwise_iou
from ..modeling.iteration import Iteration
from ..modeling.method import register_method
from ..modeling.network import ModelOutputs, Network
from .faster_ilod import FasterILOD
from .mosaic import Mosaic, has_patches
from .prototypes import Prototypes

__all__ = ["Completion"]

_MOSAIC_FEATURE_WEIGHT = 2.0  # Beside the terms on the RPN and on the box head.
_MOSAIC_REGIONS = 4  # Of each patch.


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
        self.rpn_weight *= cfg.MODEL.PROPOSAL_GENERATOR.NAME != "DenseRPN"  # See `rpn_losses`.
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

    def rpn_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Let the teacher label a `DenseRPN`'s other anchors, in place of Faster ILOD's term."""
        return iteration.rpn_losses(teacher=iteration.teacher)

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
        """Return how far the student is from the teacher, on noisy prototypes.

        Args:
            iteration: gives both models.
            means: the (M, C, P, P) prototypes of the old classes.
        """
        count = self.completion.REHEARSED * len(iteration.labels)
        drawn = torch.randint(len(means), (count,), device=means.device)
        pooled, spreads = means[drawn].float(), self.spreads[drawn, :, None, None]
        noise = torch.randn_like(pooled)
        networks = iteration.teacher.network, iteration.student.network
        if has_patches(networks[1]):
            # Half of the noise is shared by a patch's cells, or its mean would never vary.
            noise = (noise + torch.randn_like(spreads)) / math.sqrt(2)
            return _rehearse_mosaic(Mosaic(pooled + spreads * noise), *networks, iteration.stage)
        pooled += spreads * noise
        old, new = (network.box_heads[iteration.stage] for network in networks)
        pooled = F.interpolate(pooled, new.pooler.size)
        pooled = pooled.to(networks[1].kernels.dtype, memory_format=torch.channels_last)
        return teacher_cross_entropy(old.logits(pooled), new.logits(pooled)).mean()


def _rehearse_mosaic(mosaic: Mosaic, teacher: Network, student: Network, stage: int) -> Tensor:
    """Compare the two models' box heads, feature maps and RPNs on a mosaic of prototypes."""
    old_maps, new_maps = mosaic.features(teacher), mosaic.features(student)
    boxes = mosaic.boxes(student, jittered=_MOSAIC_REGIONS)
    old, new = teacher.box_heads[stage](old_maps, boxes), student.box_heads[stage](new_maps, boxes)
    drift = embedding_distillation(old.embedding, new.embedding)
    loss = (teacher_cross_entropy(old.logits, new.logits) + drift).mean()
    if teacher.rpn_head is None or student.rpn_head is None:
        return loss
    old_levels, new_levels = (
        [x[name] for name in student.rpn.in_features] for x in (old_maps, new_maps)
    )
    for before, after in zip(old_levels, new_levels, strict=True):
        drift = embedding_distillation(before.movedim(1, -1), after.movedim(1, -1))
        loss = loss + _MOSAIC_FEATURE_WEIGHT * drift.mean()
    outputs = *teacher.rpn_head(old_levels), *student.rpn_head(new_levels)
    return loss + confident_rpn_distillation(*(torch.cat(levels, 1) for levels in outputs))
