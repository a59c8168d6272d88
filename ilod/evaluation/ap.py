"""Average precision from matched detections, and PASCAL VOC's way to match them.

It repeats the arithmetic of Detectron2's evaluator, down to its rounding and its order of equal
scores, so that the two give the same figures. Boxes are x0, y0, x1, y1 in 0-based pixels.

Shapes: T IoU thresholds, D detections of one class, G objects of that class.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .detections import Detections, GroundTruth, best_overlap

__all__ = ["IOU_THRESHOLDS", "ClassMatches", "Metric", "first_claims", "voc_matches"]

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


class Metric(NamedTuple):
    """A kind of AP."""

    thresholds: Iterable[int]  # The indices of the IOU_THRESHOLDS to average over.
    recalls: np.ndarray | None  # Where precision is sampled. None takes the area under the curve.


class ClassMatches(NamedTuple):
    """One class's detections, best first, matched to the ground truth."""

    hit: np.ndarray  # (T, D)
    ignored: np.ndarray  # (T, D): on a difficult object or a crowd.
    images: np.ndarray  # (D,)
    objects: np.ndarray  # (G,): the image of each object that counts.

    def within(self, chosen: np.ndarray) -> "ClassMatches":
        """Return the matches in some images, given a boolean for each image."""
        rows, objects = chosen[self.images], self.objects[chosen[self.objects]]
        return ClassMatches(self.hit[:, rows], self.ignored[:, rows], self.images[rows], objects)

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


def voc_matches(
    detections: Detections, ground_truth: GroundTruth, by_mask: bool = False
) -> ClassMatches:
    """Match one class's detections by VOC's rule: each claims the object that it overlaps most."""
    objects = ground_truth[~ground_truth.crowd]
    detections = detections[np.argsort(-detections.scores.astype(np.float64).round(3))]
    iou, nearest = best_overlap(detections, objects, by_mask=by_mask)
    in_crowd = best_overlap(detections, ground_truth[ground_truth.crowd], of_own_area=True)[0] > 0.5
    matched = iou > IOU_THRESHOLDS[:, None]
    ignored = np.where(matched, np.append(objects.difficult, False)[nearest], in_crowd)
    hit = np.array([first_claims(claims, nearest) for claims in matched & ~ignored])
    return ClassMatches(hit, ignored, detections.image, ground_truth.image[ground_truth.ordinary])


def first_claims(claims: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return (D,) flags for the detections that are the first to claim their object.

    Args:
        claims: (D,) whether each detection, best first, claims an object.
        objects: (D,) the index of the object that each would claim.
    """
    first, rows = np.zeros(len(claims), dtype=bool), np.flatnonzero(claims)
    first[rows[np.unique(objects[rows], return_index=True)[1]]] = True
    return first
