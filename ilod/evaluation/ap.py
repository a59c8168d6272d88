"""Average precision from matched detections, and PASCAL VOC's way to match them.

It repeats the arithmetic of Detectron2's evaluator, down to its rounding and its order of equal
scores, so that the two give the same figures. Boxes are x0, y0, x1, y1 in 0-based pixels.

Shapes: T IoU thresholds, D detections of one class, G objects of that class.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .detections import Detections, GroundTruth, best_overlap

__all__ = ["IOU_THRESHOLDS", "Matches", "Metric", "first_claims", "voc_matches"]

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


class Metric(NamedTuple):
    """A kind of AP."""

    thresholds: Iterable[int]  # It is the mean over these of IOU_THRESHOLDS ...
    recalls: np.ndarray | None  # ... of the precision at these recalls, or of the whole area.


class Matches(NamedTuple):
    """One class's detections, best first, judged against the ground truth."""

    hit: np.ndarray  # (T, D)
    ignored: np.ndarray  # (T, D): on a difficult object or a crowd.
    images: np.ndarray  # (D,)
    objects: np.ndarray  # (G,): the image of each object that is to be found.

    def within(self, chosen: np.ndarray) -> "Matches":
        """Return the matches in some images, given a boolean for each image."""
        rows, objects = chosen[self.images], self.objects[chosen[self.objects]]
        return Matches(self.hit[:, rows], self.ignored[:, rows], self.images[rows], objects)

    def average_precision(self, metric: Metric) -> float:
        """Return the AP in percent, or NaN if there is no object to find."""
        if not len(self.objects):
            return float("nan")
        values = []
        for threshold in metric.thresholds:
            ranks = np.flatnonzero(self.hit[threshold][~self.ignored[threshold]]) + 1
            hits = np.arange(1, len(ranks) + 1)
            envelope = np.append(np.maximum.accumulate((hits / ranks)[::-1])[::-1], 0)
            if metric.recalls is None:
                values.append(envelope.sum() / len(self.objects))
            else:
                recall = hits / len(self.objects)
                values.append(envelope[np.searchsorted(recall, metric.recalls)].mean())
        return float(100 * np.mean(values))


def voc_matches(found: Detections, truth: GroundTruth, by_mask: bool = False) -> Matches:
    """Match one class's detections by VOC's rule: each claims the object that it overlaps most."""
    objects = truth[~truth.crowd]
    found = found[np.argsort(-found.scores.astype(np.float64).round(3))]
    iou, nearest = best_overlap(found, objects, by_mask=by_mask)
    in_crowd = best_overlap(found, truth[truth.crowd], of_own_area=True)[0] > 0.5
    matched = iou > IOU_THRESHOLDS[:, None]
    ignored = np.where(matched, np.append(objects.difficult, False)[nearest], in_crowd)
    hit = np.array([first_claims(claims, nearest) for claims in matched & ~ignored])
    return Matches(hit, ignored, found.image, truth.image[truth.ordinary])


def first_claims(claims: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Of the detections, best first, that claim one of `objects`, which is the first to do so."""
    first, rows = np.zeros(len(claims), dtype=bool), np.flatnonzero(claims)
    first[rows[np.unique(objects[rows], return_index=True)[1]]] = True
    return first
