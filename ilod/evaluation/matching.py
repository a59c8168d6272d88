"""Which detection found which object, at IoU 0.5, and what became of the others.

Detections take objects in the order of their scores, as in pycocotools. So the matches among the
detections above any threshold are those among all detections, and one matching serves them all.

Shapes: D detections, G objects, K classes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .detections import Detections, GroundTruth, best_overlap, overlaps

__all__ = ["NO_MATCH", "Matching"]

NO_MATCH = -1
_IOU = 0.5


@dataclass
class Matching:
    """A model's detections in a dataset, each with the object that it found.

    Attributes:
        detections: best first, without those on a difficult object or a crowd of their class.
        objects: the ground truth that counts.
        found: (D,) the row in `objects` that each detection found, or `NO_MATCH`.
    """

    detections: Detections
    objects: GroundTruth
    found: np.ndarray

    @classmethod
    def of(cls, detections: Detections, ground_truth: GroundTruth) -> Self:
        """Match the detections in a dataset to its annotations."""
        detections = detections[np.argsort(-detections.scores, kind="stable")]
        objects = ground_truth[ground_truth.ordinary]
        found = _assign(detections, objects, same_class=True)
        ignored = np.zeros(len(detections), bool)
        for rows, of_own_area in (ground_truth.difficult, False), (ground_truth.crowd, True):
            overlap, _ = best_overlap(detections, ground_truth[rows], of_own_area, same_class=True)
            ignored |= (overlap >= _IOU) & (found == NO_MATCH)
        return cls(detections[~ignored], objects, found[~ignored])

    @property
    def hit(self) -> np.ndarray:
        """Return (D,) flags for the detections that found an object."""
        return self.found != NO_MATCH

    @property
    def missed(self) -> np.ndarray:
        """Return (G,) flags for the objects that no detection found."""
        return ~np.isin(np.arange(len(self.objects)), self.found)

    def above(self, thresholds: np.ndarray) -> Self:
        """Return the matching of the detections that reach their class's one of (K,) thresholds."""
        kept = self.detections.scores >= thresholds[self.detections.classes]
        return type(self)(self.detections[kept], self.objects, self.found[kept])

    def mistaken(self) -> np.ndarray:
        """Pair false detections with the missed objects of other classes that they lie on.

        Returns:
            (D,) the row in `objects` that each detection gave the wrong class, or `NO_MATCH`.
        """
        missed = np.flatnonzero(self.missed)
        rows = np.full(len(self.detections), NO_MATCH)
        taken = _assign(self.detections[~self.hit], self.objects[missed], same_class=False)
        rows[~self.hit] = np.append(missed, NO_MATCH)[taken]
        return rows


def _assign(detections: Detections, objects: GroundTruth, same_class: bool) -> np.ndarray:
    """Let each detection in turn take the free object that it overlaps most. Return their rows."""
    found, is_taken = np.full(len(detections), NO_MATCH), np.zeros(len(objects), bool)
    for rows, columns, iou in overlaps(detections, objects):
        allowed = (detections.classes[rows, None] == objects.classes[columns]) == same_class
        i, j = np.nonzero(allowed & (iou >= _IOU))
        order = np.lexsort((-iou[i, j], i))
        for row, column in zip(rows[i[order]], columns.start + j[order], strict=True):
            if found[row] == NO_MATCH and not is_taken[column]:
                found[row], is_taken[column] = column, True
    return found
