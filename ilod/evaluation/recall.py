"""How many objects some proposals cover."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from detectron2.structures import Boxes, pairwise_iou
from numpy.typing import ArrayLike

from ..data.readers.dataset import Record
from .detections import GroundTruth

__all__ = ["proposal_recall"]

_BEST = 100
_THRESHOLDS = 0.5, 0.7


def proposal_recall(
    records: Sequence[Record], proposals: Iterable[ArrayLike]
) -> dict[str, float | None]:
    """The percentage of ordinary objects that a proposal overlaps; None if there are none.

    `proposals` are each picture's (R, 4) boxes, best first. The keys are "IoU 0.5", and
    "IoU 0.5, best 100" for the first boxes alone; likewise for 0.7.
    """
    overlaps: dict[str, list[float]] = {"": [], f", best {_BEST}": []}
    for record, boxes in zip(records, proposals, strict=True):
        truth = GroundTruth.of([record])
        objects, found = (Boxes(torch.as_tensor(x)) for x in (truth.boxes[truth.ordinary], boxes))
        iou = pairwise_iou(objects, found).numpy()
        for best, columns in zip(overlaps.values(), (iou, iou[:, :_BEST]), strict=True):
            best += columns.max(1, initial=0).tolist()
    return {
        f"IoU {threshold}{limit}": float(100 * np.mean(np.array(best) >= threshold))
        if best
        else None
        for threshold in _THRESHOLDS
        for limit, best in overlaps.items()
    }
