"""Forgetting, measured without old labels: which of the old model's detections remain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .rows import Found, Truth, best_overlap

__all__ = ["CONFIDENT", "Comparison"]

CONFIDENT = 0.5  # An old detection counts from this score.
STILL_FOUND = 0.3  # It is kept down to this one, so that 0.51 becoming 0.49 is not a loss.


@dataclass
class Comparison:
    """An old and a new model's detections in the same pictures."""

    before: Found
    after: Found
    counted: Found  # The old model's confident detections.
    kept: np.ndarray  # Which of them the new model makes too: the same class, at IoU over 0.5.

    @classmethod
    def of(cls, before: Found, after: Found, truth: Truth, labelled: bool = False) -> "Comparison":
        """A detection that the labels show to be wrong is no loss, and is not counted.

        That is one on another class's box or, if the old classes are all `labelled`, on none.
        """
        counted, objects = before[before.scores >= CONFIDENT], truth[~truth.crowd]
        right = best_overlap(counted, objects, same_class=True)[0] > 0.5
        counted = counted[right if labelled else right | (best_overlap(counted, objects)[0] <= 0.5)]
        remaining = after[after.scores >= STILL_FOUND]
        return cls(
            before, after, counted, best_overlap(counted, remaining, same_class=True)[0] > 0.5
        )

    def retention(self, old_classes: Sequence[str], pictures: int) -> dict[str, Any]:
        """Percentages kept, with the number of detections that each rests on.

        For a model with masks, "mask_iou" compares the old and new masks of those that are kept.
        """
        by_class = {
            name: _share(self.kept[self.counted.classes == index])
            for index, name in enumerate(old_classes)
        }
        unseen = [name for name, share in by_class.items() if not share["detections"]]
        found = _share(self.kept) | {"pictures": pictures, "per_class": by_class, "unseen": unseen}
        if any((kept := self.counted[self.kept]).masks):
            remaining = self.after[self.after.scores >= STILL_FOUND]
            overlap, _ = best_overlap(kept, remaining, same_class=True, by_mask=True)
            found["mask_iou"] = float(overlap.mean())
        return found

    def worst(self, count: int) -> list[int]:
        """The pictures that lost the most, by the scores of what they lost."""
        lost = self.counted[~self.kept]
        weight = np.bincount(lost.image, lost.scores)
        return [int(i) for i in np.argsort(-weight, kind="stable")[:count] if weight[i] > 0]


def _share(kept: np.ndarray) -> dict[str, Any]:
    return {"retention": float(100 * kept.mean()) if len(kept) else None, "detections": len(kept)}
