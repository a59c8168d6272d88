"""What the RPN is taught about old objects that a step leaves unlabelled (section 4).

Shapes: A anchors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_backbone, build_proposal_generator
from torch import Tensor

from ...data.images import resized_shape
from ...data.readers.dataset import Record
from ...errors import InputError
from ...evaluation.detections import GroundTruth
from ...modeling.batch import CROWD, Targets
from ...modeling.sampling import match

__all__ = ["AnchorLabeller", "AnchorLabels", "totals"]


class AnchorLabels(NamedTuple):
    """One picture's (A, 4) anchors in its own pixels, and (A,) labels."""

    boxes: Tensor
    positive: Tensor  # With the new classes labelled.
    negative: Tensor
    full_positive: Tensor  # With the old classes labelled too.
    full_negative: Tensor

    @property
    def false_negative(self) -> Tensor:
        return self.negative & self.full_positive


class AnchorLabeller:
    """Labels a detector's anchors as its training does, at its largest training size."""

    def __init__(self, cfg: CfgNode, num_old: int) -> None:
        """Classes from `num_old` on are the new ones."""
        self.rpn = build_proposal_generator(cfg, build_backbone(cfg).output_shape())
        if self.rpn is None:
            raise InputError("The detector has fixed proposals, so it has no anchors to analyse.")
        self.num_old = num_old
        self.sizes = int(np.max(cfg.INPUT.MIN_SIZE_TRAIN)), cfg.INPUT.MAX_SIZE_TRAIN

    def __call__(self, record: Record) -> AnchorLabels:
        height, width = resized_shape(record["height"], record["width"], *self.sizes)
        size = torch.tensor([width, height])
        scale = (size / torch.tensor([record["width"], record["height"]])).repeat(2)
        generator = self.rpn.anchor_generator
        grids = [(math.ceil(height / x), math.ceil(width / x)) for x in generator.strides]
        anchors = torch.cat([x.tensor for x in generator([torch.empty(0, *x) for x in grids])])
        if (margin := self.rpn.anchor_boundary_thresh) >= 0:
            inside = ((anchors[:, :2] >= -margin) & (anchors[:, 2:] < size + margin)).all(1)
        else:
            inside = torch.ones(len(anchors), dtype=torch.bool)

        truth = GroundTruth.of([record])
        boxes = torch.from_numpy(truth.boxes).float() * scale
        classes = torch.from_numpy(np.where(truth.crowd, CROWD, truth.classes))
        labels = []
        for lowest in self.num_old, 0:
            kept = torch.from_numpy(truth.classes >= lowest)
            targets = Targets(boxes[kept][None], classes[kept][None])
            matches = match(anchors[None], targets, self.rpn.anchor_matcher)
            labels += [matches.positive[0, inside], matches.negative[0, inside]]
        return AnchorLabels(anchors[inside] / scale, *labels)

    def count(self, record: Record) -> dict[str, float]:
        """A picture's anchors by kind. The "sampled" ones are the expected numbers in one draw."""
        labels, batch = self(record), self.rpn.batch_size_per_image
        masks = {
            "positives": labels.positive,
            "negatives": labels.negative,
            "positives_if_all_labelled": labels.full_positive,
            "negatives_if_all_labelled": labels.full_negative,
            "negatives_on_old_objects": labels.negative & ~labels.full_negative,
            "false_negatives": labels.false_negative,
        }
        counts = {kind: int(mask.sum()) for kind, mask in masks.items()}
        room = batch - min(counts["positives"], int(batch * self.rpn.positive_fraction))
        share = min(room / max(counts["negatives"], 1), 1)
        return {
            "anchors": len(labels.boxes),
            **counts,
            "sampled_negatives": share * counts["negatives"],
            "sampled_false_negatives": share * counts["false_negatives"],
        }


def totals(counts: Sequence[dict[str, float]]) -> dict[str, float]:
    """The sums over pictures, and the paper's false-negative rate: a share of the negatives."""
    summed = {kind: sum(own[kind] for own in counts) for kind in counts[0]}
    return summed | {
        "false_negative_percent": 100 * summed["false_negatives"] / max(summed["negatives"], 1),
        "images": len(counts),
        "images_with_false_negatives": sum(own["false_negatives"] > 0 for own in counts),
    }
