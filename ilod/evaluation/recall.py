"""How many objects some proposals cover."""

from collections.abc import Iterable, Sequence
from statistics import fmean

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
    """Measure the percentage of objects that a proposal covers.

    Args:
        records: the images. Their difficult objects and crowds do not count.
        proposals: each image's (R, 4) boxes, best first.

    Returns:
        The recall under "IoU 0.5", that of the first boxes alone under "IoU 0.5, best 100", and
        likewise for 0.7. Each is None if there are no objects.
    """
    overlaps: dict[str, list[float]] = {"": [], f", best {_BEST}": []}
    for record, boxes in zip(records, proposals, strict=True):
        ground_truth = GroundTruth.of([record])
        objects = Boxes(torch.as_tensor(ground_truth.boxes[ground_truth.ordinary]))
        iou = pairwise_iou(objects, Boxes(torch.as_tensor(boxes))).numpy()
        for best, columns in zip(overlaps.values(), (iou, iou[:, :_BEST]), strict=True):
            best += columns.max(1, initial=0).tolist()
    return {
        f"IoU {level}{limit}": 100 * fmean(iou >= level for iou in best) if best else None
        for level in _THRESHOLDS
        for limit, best in overlaps.items()
    }
