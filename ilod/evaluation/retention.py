"""Forgetting, measured without old labels: how far the new model still behaves as the old one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .detections import Detections, GroundTruth, Rows, best_overlap, overlaps

__all__ = ["CONFIDENT", "STILL_DETECTED", "Comparison"]

CONFIDENT = 0.5  # A detection counts from this score.
STILL_DETECTED = 0.3  # It is kept down to this one, so that 0.51 becoming 0.49 is not a loss.


@dataclass
class Comparison:
    """An old and a new model's detections in the same images."""

    before: Detections
    after: Detections
    counted: Detections  # The old model's confident detections.
    kept: np.ndarray  # Which of them the new model makes too, with no other class above them.
    taken_over: np.ndarray  # Which of them it now gives to another class.
    added: Detections  # Its confident detections of nothing that was there, in old-only images.
    refuted: tuple[Detections, Detections]  # Each model's confident ones that the labels deny.

    @classmethod
    def of(
        cls,
        before: Detections,
        after: Detections,
        ground_truth: GroundTruth,
        labelled: bool | np.ndarray = False,
        num_old: int | None = None,
    ) -> "Comparison":
        """Compare two models. A detection that the labels refute is no loss if it goes.

        Args:
            before: the old model's detections.
            after: the new model's.
            ground_truth: whatever annotations there are.
            labelled: whether all of a class's objects in an image are annotated, as one boolean
                or as one for each image and class. A detection that matches none is then wrong.
                Elsewhere it is wrong only if it lies on another class's box.
            num_old: the number of old classes. An image with no object of a later class is
                old-only. By default every image is.
        """
        objects = ground_truth[~ground_truth.crowd]
        old, new = before[before.scores >= STILL_DETECTED], after[after.scores >= STILL_DETECTED]
        counted, confident = (x[x.scores >= CONFIDENT] for x in (before, after))
        is_false = _refuted(counted, objects, labelled)
        refuted = counted[is_false], confident[_refuted(confident, objects, labelled)]
        counted = counted[~is_false]

        unconfirmed = new[~_on(new, objects)]
        own, _ = _leader(counted, new, same_class=True)
        rival, rival_class = _leader(counted, unconfirmed)
        was_leading = rival_class == _leader(counted, old)[1]
        taken_over = (rival > own) & (rival_class != counted.classes) & ~was_leading

        added = unconfirmed[unconfirmed.scores >= CONFIDENT]
        mixed = ground_truth.image[ground_truth.classes >= (np.inf if num_old is None else num_old)]
        in_crowd = (
            best_overlap(added, ground_truth[ground_truth.crowd], True, same_class=True)[0] > 0.5
        )
        explained = _on(added, old) | _on(added, counted[taken_over], False) | in_crowd
        added = added[~explained & ~np.isin(added.image, mixed)]
        return cls(before, after, counted, (own > 0) & ~taken_over, taken_over, added, refuted)

    def retention(self, old_classes: Sequence[str], num_images: int) -> dict[str, Any]:
        """Sum up the comparison over a number of images.

        Returns:
            "retention" is the kept detections as a percentage of the old "detections" and the
            "added" ones together. "taken_over" counts the lost ones that went to another class.
            "per_class" has the same for each old class, and "unseen" those with no detection.
            "refuted" counts, by old class, both models' detections that the labels show are false.
            For a model with masks, "mask_iou" compares the old and new masks of those kept.
        """
        by_class = {
            name: self._share(self.counted.classes == index, self.added.classes == index)
            for index, name in enumerate(old_classes)
        }
        unseen = [name for name, share in by_class.items() if not share["detections"]]
        summary = self._share(self.counted.classes >= 0, self.added.classes >= 0)
        summary |= {"pictures": num_images, "per_class": by_class, "unseen": unseen}
        counts = np.array(
            [
                np.bincount(x.classes, minlength=len(old_classes))[: len(old_classes)]
                for x in self.refuted
            ]
        )
        summary["refuted"] = {
            k: x for k, x in zip(old_classes, counts.T.tolist(), strict=True) if any(x)
        }
        if any((kept := self.counted[self.kept]).masks):
            remaining = self.after[self.after.scores >= STILL_DETECTED]
            overlap, _ = best_overlap(kept, remaining, same_class=True, by_mask=True)
            summary["mask_iou"] = float(overlap.mean())
        return summary

    def worst(self, count: int) -> list[int]:
        """Return the images that changed most, by the scores of what was lost and added."""
        changed = Detections.join([self.counted[~self.kept], self.added])
        weight = np.bincount(changed.image, changed.scores)
        return [int(i) for i in np.argsort(-weight, kind="stable")[:count] if weight[i] > 0]

    def _share(self, counted: np.ndarray, added: np.ndarray) -> dict[str, Any]:
        detections, extra = int(counted.sum()), int(added.sum())
        kept = int(self.kept[counted].sum())
        return {
            "retention": 100 * kept / (detections + extra) if detections else None,
            "detections": detections,
            "taken_over": int(self.taken_over[counted].sum()),
            "added": extra,
        }


def _refuted(found: Detections, objects: GroundTruth, labelled: bool | np.ndarray) -> np.ndarray:
    if isinstance(labelled, np.ndarray):
        labelled = labelled[found.image, found.classes]
    return ~_on(found, objects) & (labelled | _on(found, objects, False))


def _on(queries: Rows, others: Rows, same_class: bool = True) -> np.ndarray:
    return best_overlap(queries, others, same_class=same_class)[0] > 0.5


def _leader(
    queries: Rows, others: Detections, same_class: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and class of the best of `others` on each query, or 0 and -1 for none."""
    scores, classes = np.zeros(len(queries)), np.full(len(queries), -1)
    for rows, columns, overlap in overlaps(queries, others):
        own = np.where(overlap > 0.5, others.scores[columns], 0)
        if same_class:
            own *= queries.classes[rows, None] == others.classes[columns]
        scores[rows], classes[rows] = own.max(1), others.classes[columns][own.argmax(1)]
    return scores, np.where(scores > 0, classes, -1)
