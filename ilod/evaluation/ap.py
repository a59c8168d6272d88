"""PASCAL VOC average precision, with no loop over detections.

It repeats the arithmetic of Detectron2's evaluator, down to its rounding and its order of equal
scores, so that the two give the same figures. Boxes are x0, y0, x1, y1 in 0-based pixels.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

__all__ = ["IOU_THRESHOLDS", "Found", "Truth", "average_precision", "best_overlap"]

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


@dataclass
class _Rows:
    """Boxes of a whole data set, one a row, in the order of their pictures."""

    image: np.ndarray  # The index of the picture.
    classes: np.ndarray
    boxes: np.ndarray

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass
class Found(_Rows):
    scores: np.ndarray


@dataclass
class Truth(_Rows):
    difficult: np.ndarray  # Finding it counts neither way.
    crowd: np.ndarray  # Nor does a false detection that lies mostly inside it.


def average_precision(found: Found, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """One class's 11-point and all-point AP at each of IOU_THRESHOLDS, in percent.

    Both are NaN if it has no object to find.
    """
    objects = truth[~truth.crowd]
    total = np.count_nonzero(~objects.difficult)
    if total == 0:
        return np.full(len(IOU_THRESHOLDS), np.nan), np.full(len(IOU_THRESHOLDS), np.nan)
    found = found[np.argsort(-found.scores.astype(np.float64).round(3))]
    iou, nearest = best_overlap(found, objects)
    in_crowd = best_overlap(found, truth[truth.crowd], of_own_area=True)[0] > 0.5

    eleven_point, all_point = [], []
    for threshold in IOU_THRESHOLDS:
        matched = iou > threshold
        ignored = np.where(matched, objects.difficult[nearest], in_crowd)
        claims = np.flatnonzero(matched & ~ignored)
        hit = np.zeros(len(found), dtype=bool)
        hit[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
        hits = np.cumsum(hit[~ignored])
        recall, precision = hits / total, hits / np.arange(1, len(hits) + 1)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        eleven_point.append(envelope[np.searchsorted(recall, np.arange(0, 1.1, 0.1))].mean())
        all_point.append(np.diff(recall, prepend=0) @ envelope[:-1])
    return 100 * np.array(eleven_point), 100 * np.array(all_point)


def best_overlap(
    found: _Rows, others: _Rows, of_own_area: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `found`, its highest IoU with one of `others` in its picture, and which one."""
    first = np.searchsorted(others.image, found.image)
    count = np.searchsorted(others.image, found.image, side="right") - first
    starts = np.cumsum(count) - count
    row = np.repeat(np.arange(len(found)), count)
    column = np.arange(len(row)) - starts[row] + first[row]

    # VOC counts pixels from 1 and includes both ends; results files keep one decimal.
    offset = np.array([1, 1, 0, 0], dtype=found.boxes.dtype)
    a = (found.boxes + offset).astype(np.float64).round(1)[row]
    b = (others.boxes + offset).astype(np.float64)[column]
    sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1
    shared = sides.clip(min=0).prod(1)
    own, other = ((box[:, 2:] - box[:, :2] + 1).prod(1) for box in (a, b))
    overlap = shared / np.maximum(own if of_own_area else own + other - shared, 1e-12)

    best, nearest = np.zeros(len(found)), np.zeros(len(found), dtype=np.int64)
    winners = np.lexsort((-overlap, row))[starts[count > 0]]
    best[count > 0], nearest[count > 0] = overlap[winners], column[winners]
    return best, nearest
