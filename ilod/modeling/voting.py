"""A box predictor that makes its detections of more than each region's own prediction.

Shapes: R regions, M detections, K classes. Every argument may also have a leading N for images.
"""

from typing import Any

import torch
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor

from .boxes import iou_and_giou

__all__ = ["VotingOutputLayers"]

_VOTING_IOU = 0.6
_SHARPNESS = 1.5  # A vote's weight is its score to this power.


class VotingOutputLayers(FastRCNNOutputLayers):
    """Detectron2's predictor for class-agnostic boxes, with two more steps when it detects.

    A score is a geometric mean of the class's probability, which counts twice, and of how well a
    `DenseRPN` expects its proposal to fit. After NMS, each box moves to the weighted mean
    of those that overlap it (Gidaris and Komodakis, 2015).
    """

    @staticmethod
    def rescore(probabilities: Tensor, objectness: Tensor) -> Tensor:
        """Return the (R, K) scores, given (R, K) class probabilities and (R,) objectness logits."""
        return (probabilities.square() * objectness.sigmoid()[..., None]) ** (1 / 3)

    @staticmethod
    def vote(found: Tensor, classes: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
        """Return the (M, 4) boxes that the regions vote for.

        Args:
            found, classes: the (M, 4) boxes and the (M,) classes that have survived NMS.
            boxes, scores: every region's (R, 4) predicted box and (R, K) scores.
        """
        is_class = classes[..., None] == torch.arange(scores.shape[-1], device=scores.device)
        iou, _ = iou_and_giou(found.unsqueeze(-2), boxes.unsqueeze(-3))
        weights = (is_class.float() @ scores.transpose(-1, -2) ** _SHARPNESS) * (iou > _VOTING_IOU)
        total = weights.sum(-1, keepdim=True)
        return torch.where(total > 0, weights @ boxes / total.clamp(min=1e-12), found)

    def predict_probs(self, predictions: Any, proposals: list[Instances]) -> list[Tensor]:
        """Return each image's (R, K + 1) scores."""
        pairs = zip(super().predict_probs(predictions, proposals), proposals, strict=True)
        return [self.rescore(own, regions.objectness_logits) for own, regions in pairs]

    def inference(self, predictions: Any, proposals: list[Instances]) -> tuple[list, list]:
        """Return each image's detections, and the indices of the regions that they come from."""
        instances, indices = super().inference(predictions, proposals)
        voters = (
            self.predict_boxes(predictions, proposals),
            self.predict_probs(predictions, proposals),
        )
        for found, boxes, scores in zip(instances, *voters, strict=True):
            boxes = Boxes(boxes)
            boxes.clip(found.image_size)
            own = found.pred_boxes.tensor, found.pred_classes
            found.pred_boxes = Boxes(self.vote(*own, boxes.tensor, scores))
        return instances, indices
