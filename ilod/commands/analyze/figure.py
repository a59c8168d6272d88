"""A picture like the paper's Figure 3."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from ...data.readers.dataset import Record
from ...data.readers.images import read_image
from ...evaluation.detections import GroundTruth
from ...report.drawing import contact_sheet, draw
from .anchors import AnchorLabels

__all__ = ["anchor_figure"]

_SIDE = 400
_POSITIVE, _FALSE_NEGATIVE = "#00ff40", "#ff2020"


def anchor_figure(
    record: Record, labels: AnchorLabels, class_names: Sequence[str], num_old: int
) -> Image.Image:
    """The positive anchors with all labels and with the new ones, then the false negatives."""
    pixels, truth = read_image(record["file_name"]) // 3 * 2, GroundTruth.of([record])  # Dimmed.
    old = truth.classes < num_old

    def panel(anchors: Tensor, colour: str, unlabelled: np.ndarray | None) -> Image.Image:
        picture = draw(
            pixels,
            truth.boxes,
            truth.classes,
            class_names=class_names,
            dashed=unlabelled,
            min_side=_SIDE,
        )
        pen = ImageDraw.Draw(picture)
        for box in (labels.boxes[anchors] * picture.width / record["width"]).tolist():
            pen.rectangle(box, outline=colour)
        return picture

    wrong, negatives = int(labels.false_negative.sum()), int(labels.negative.sum())
    panels = {
        f"All labelled: {labels.full_positive.sum()} positive anchors": panel(
            labels.full_positive, _POSITIVE, None
        ),
        f"New classes labelled: {labels.positive.sum()} positive": panel(
            labels.positive, _POSITIVE, old
        ),
        f"{wrong} of {negatives} negatives are false": panel(
            labels.false_negative, _FALSE_NEGATIVE, old
        ),
    }
    return contact_sheet([list(panels.values())], list(panels))
