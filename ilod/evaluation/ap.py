"""PASCAL VOC average precision, with no loop over detections.

It repeats the arithmetic of Detectron2's evaluator, down to its rounding and its order of equal
scores, so that the two give the same figures. Boxes are x0, y0, x1, y1 in 0-based pixels.
"""

import numpy as np

from .rows import Found, Truth, best_overlap

__all__ = ["IOU_THRESHOLDS", "average_precision", "first_claims"]

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


def average_precision(
    found: Found, truth: Truth, by_mask: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """One class's 11-point and all-point AP at each of IOU_THRESHOLDS, in percent.

    Both are NaN if it has no object to find.
    """
    objects = truth[~truth.crowd]
    total = np.count_nonzero(~objects.difficult)
    if total == 0:
        return np.full(len(IOU_THRESHOLDS), np.nan), np.full(len(IOU_THRESHOLDS), np.nan)
    found = found[np.argsort(-found.scores.astype(np.float64).round(3))]
    iou, nearest = best_overlap(found, objects, by_mask=by_mask)
    in_crowd = best_overlap(found, truth[truth.crowd], of_own_area=True)[0] > 0.5

    eleven_point, all_point = [], []
    for threshold in IOU_THRESHOLDS:
        matched = iou > threshold
        ignored = np.where(matched, objects.difficult[nearest], in_crowd)
        hits = np.cumsum(first_claims(matched & ~ignored, nearest)[~ignored])
        recall, precision = hits / total, hits / np.arange(1, len(hits) + 1)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        eleven_point.append(envelope[np.searchsorted(recall, np.arange(0, 1.1, 0.1))].mean())
        all_point.append(np.diff(recall, prepend=0) @ envelope[:-1])
    return 100 * np.array(eleven_point), 100 * np.array(all_point)


def first_claims(claims: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Of the detections, best first, that claim one of `objects`, which is the first to do so."""
    first, rows = np.zeros(len(claims), dtype=bool), np.flatnonzero(claims)
    first[rows[np.unique(objects[rows], return_index=True)[1]]] = True
    return first
