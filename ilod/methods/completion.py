"""Label completion: the teacher supplies the labels that the new data leaves out.

Every object of a new class is labelled, so any other region is an old class or background, and the
teacher knows which. Shapes: N images, S sampled regions, O old classes.
"""

import math

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor

from ..losses import completed_cross_entropy, embedding_distillation, weighted_box_distillation
from ..modeling.batch import PADDING, Targets
from ..modeling.boxes import pairwise_iou
from ..modeling.network import Outputs
from ..modeling.step import Step
from .base import register_method
from .faster_ilod import FasterILOD

__all__ = ["Completion"]


@register_method("completion")
class Completion(FasterILOD):
    capturable = True

    SCORE = 0.5  # The teacher's detections above this are taken for objects ...
    COUNT = 12  # ... this many in a picture at most ...
    NMS = 0.3  # ... once each ...
    SAME_OBJECT = 0.6  # ... unless they overlap a labelled box by more than this.
    NEAR = 0.3  # A region that overlaps a labelled box this much is judged by that box.
    PRIOR = 0.01  # How likely a new class starts out, beside background.

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.roi_weight = 0.0
        self.embedding_weight = self.settings.EMBEDDING_WEIGHT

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
        labelled = (regions.target < step.student.batch.classes.shape[1]) & (
            regions.iou >= self.NEAR
        )
        error = completed_cross_entropy(student.logits, step.labels, teacher.logits, labelled)
        boxes = weighted_box_distillation(teacher.logits, teacher.deltas, student.deltas)
        drift = self.embedding_weight * embedding_distillation(teacher.embedding, student.embedding)
        return step.box_losses(error, regress=labelled) | {
            "loss_distill_box": step.region_mean(boxes * ~labelled),
            "loss_distill_embedding": step.region_mean(drift * ~labelled),
        }
