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
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from torch import Tensor

from ...data.images import resized_shape
from ...data.readers.dataset import Record
from ...data.readers.images import read_image
from ...errors import InputError
from ...evaluation.detections import GroundTruth
from ...modeling.batch import CROWD, Targets
from ...modeling.sampling import inside_image, match
from ...report.drawing import contact_sheet, draw

__all__ = ["AnchorLabeller", "AnchorLabels", "anchor_figure", "totals"]


class AnchorLabels(NamedTuple):
    """One image's (A, 4) anchors in its own pixels, and their (A,) boolean labels."""

    boxes: Tensor
    positive: Tensor  # With the new classes labelled.
    negative: Tensor
    full_positive: Tensor  # With the old classes labelled too.
    full_negative: Tensor

    @property
    def false_negative(self) -> Tensor:
        """Return the negatives that would be positive if the old classes were labelled."""
        return self.negative & self.full_positive


class AnchorLabeller:
    """Labels a detector's anchors as its training does, at its largest training size."""

    def __init__(self, cfg: CfgNode, num_old: int) -> None:
        """Build the RPN of `cfg`. The classes from `num_old` on are the new ones."""
        self.rpn = build_proposal_generator(cfg, build_backbone(cfg).output_shape())
        if self.rpn is None:
            raise InputError("The detector has fixed proposals, so it has no anchors to analyse.")
        if cfg.MODEL.PROPOSAL_GENERATOR.NAME != "RPN":
            raise InputError(
                f"The detector's {cfg.MODEL.PROPOSAL_GENERATOR.NAME} labels anchors by what it "
                "predicts, and samples none. The paper's analysis is for Detectron2's own RPN."
            )
        self.num_old = num_old
        self.sizes = int(np.max(cfg.INPUT.MIN_SIZE_TRAIN)), cfg.INPUT.MAX_SIZE_TRAIN

    def __call__(self, record: Record) -> AnchorLabels:
        """Label the anchors of an image that is annotated for all classes."""
        height, width = resized_shape(record["height"], record["width"], *self.sizes)
        size = torch.tensor([width, height])
        scale = (size / torch.tensor([record["width"], record["height"]])).repeat(2)
        generator = self.rpn.anchor_generator
        grids = [(math.ceil(height / x), math.ceil(width / x)) for x in generator.strides]
        anchors = torch.cat([x.tensor for x in generator([torch.empty(0, *x) for x in grids])])
        inside = inside_image(anchors[None], size[None], self.rpn.anchor_boundary_thresh)[0]

        ground_truth = GroundTruth.of([record])
        boxes = torch.from_numpy(ground_truth.boxes).float() * scale
        classes = torch.from_numpy(np.where(ground_truth.crowd, CROWD, ground_truth.classes))
        labels = []
        for lowest in self.num_old, 0:  # First with the new classes labelled, then with all.
            kept = torch.from_numpy(ground_truth.classes >= lowest)
            targets = Targets(boxes[kept][None], classes[kept][None])
            matches = match(anchors[None], targets, self.rpn.anchor_matcher)
            labels += [matches.positive[0, inside], matches.negative[0, inside]]
        return AnchorLabels(anchors[inside] / scale, *labels)

    def count(self, record: Record) -> dict[str, float]:
        """Count an image's anchors by kind. The "sampled" counts are expected values."""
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
    """Sum the counts over images, and add the paper's rate: false negatives over negatives."""
    summed = {kind: sum(image[kind] for image in counts) for kind in counts[0]}
    return summed | {
        "false_negative_percent": 100 * summed["false_negatives"] / max(summed["negatives"], 1),
        "images": len(counts),
        "images_with_false_negatives": sum(image["false_negatives"] > 0 for image in counts),
    }


def anchor_figure(
    record: Record, labels: AnchorLabels, class_names: Sequence[str], num_old: int
) -> Image.Image:
    """Draw the paper's Figure 3 for one image: its positive anchors, and its false negatives.

    Args:
        record: the image, with the annotations of all classes.
        labels: its anchors.
        class_names: the old classes, followed by the new.
        num_old: the number of old classes. Their boxes are dashed where they go unlabelled.
    """
    dimmed, objects = read_image(record["file_name"]) // 3 * 2, GroundTruth.of([record])
    is_old, negatives = objects.classes < num_old, labels.negative.sum()

    def panel(anchors: Tensor, colour: str, dashed: ArrayLike = False) -> Image.Image:
        boxes, classes = objects.boxes, objects.classes
        image = draw(dimmed, boxes, classes, class_names=class_names, dashed=dashed, min_side=400)
        for box in (labels.boxes[anchors] * image.width / record["width"]).tolist():
            ImageDraw.Draw(image).rectangle(box, outline=colour)
        return image

    full, new, false = labels.full_positive, labels.positive, labels.false_negative
    panels = {
        f"All labelled: {full.sum()} positive anchors": panel(full, "lime"),
        f"New classes labelled: {new.sum()} positive": panel(new, "lime", is_old),
        f"{false.sum()} of {negatives} negatives are false": panel(false, "red", is_old),
    }
    return contact_sheet([list(panels.values())], list(panels))
