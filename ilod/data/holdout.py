"""Making a validation split for a dataset that has none."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from ..errors import InputError
from .identity import duplicate_groups, source_image
from .protocol import is_ordinary
from .readers.dataset import Record

__all__ = ["hold_out"]

_BACKGROUND = -1
_ATTEMPTS = 20


def hold_out(
    records: Sequence[Record], share: float, seed: int, keep: Sequence[Record] = ()
) -> tuple[list[Record], list[Record]]:
    """Split a dataset into a training and a validation side.

    About `share` of each class's images, and of the background images, go to validation. A class
    never loses its last training image. One with two images or more is on both sides, unless other
    rare classes in the same images forbid it. Near-duplicates stay together.
    Difficult and crowd boxes do not count, since they are neither taught nor scored.

    Args:
        records: dataset dicts.
        share: between 0 and 1.
        seed: decides the draw, together with the files' base names.
        keep: records that must stay on the training side, as must their near-duplicates.

    Returns:
        The training and the validation records, each sorted by file name.
    """
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, not {share}.")
    records = sorted(records, key=lambda r: (r["file_name"], str(r.get("image_id"))))
    names: dict[int, str] = {}  # A group goes by the name of its first image.
    groups = [
        names.setdefault(group, source_image(record["file_name"]))
        for group, record in zip(duplicate_groups(records), records, strict=True)
    ]
    kept, pinned = {record["file_name"] for record in keep}, set()
    classes: dict[str, set[int]] = defaultdict(set)
    for group, record in zip(groups, records, strict=True):
        classes[group].update(x["category_id"] for x in record["annotations"] if is_ordinary(x))
        if record["file_name"] in kept:
            pinned.add(group)
    draw = partial(_Selection, classes, Counter(groups), pinned, share)

    # Putting every class on both sides is set splitting, which has no fast exact method.
    best = draw(f"{seed}")
    for attempt in range(1, _ATTEMPTS):
        if best.num_missed:
            best = min(best, draw(f"{seed}/{attempt}"), key=lambda x: x.num_missed)
    best.fill()

    train = [x for group, x in zip(groups, records, strict=True) if group not in best.val]
    return train, [x for group, x in zip(groups, records, strict=True) if group in best.val]


class _Selection:
    """One seeded choice of validation groups, which starts with one group for each class.

    A group is an image together with its near-duplicates.

    Args:
        classes: the classes in each group.
        sizes: the number of images in each group.
        pinned: the groups that must stay in training.
        share: the share of the images to hold out.
        seed: decides the order in which groups are tried.

    Attributes:
        val: the groups that are held out.
        num_missed: the number of classes that could not be given a validation group.
    """

    def __init__(
        self,
        classes: dict[str, set[int]],
        sizes: Counter[str],
        pinned: set[str],
        share: float,
        seed: str,
    ) -> None:
        self.sizes, self.share, self.size = sizes, share, 0
        self.total = round(share * sizes.total())

        def rank(group: str) -> tuple[bool, bytes, str]:
            # Only the base name counts, so moving the dataset keeps the split.
            name = os.fsencode(f"{seed}:{os.path.basename(group)}")
            return sizes[group] >= max(2 * self.total, 2), hashlib.sha256(name).digest(), group

        self.classes = {key: classes[key] or {_BACKGROUND} for key in sorted(classes, key=rank)}
        self.groups: dict[int, list[str]] = defaultdict(list)
        for group, present in self.classes.items():
            for category in present:
                self.groups[category].append(group)
        self.val: set[str] = set()
        self.pinned = set(pinned)  # These groups stay in training.
        self.num_held: Counter[int] = Counter()
        self.num_free = {category: len(set(x) - pinned) for category, x in self.groups.items()}
        for category in self.groups:
            self._pin_last(category)

        self.num_missed = 0
        waiting = {category for category, found in self.groups.items() if len(found) > 1}
        waiting.discard(_BACKGROUND)
        while waiting:
            category = min(waiting, key=lambda c: (self.num_free[c], c))  # Fewest choices first.
            waiting.remove(category)
            self._take(category, 1, sizes.total())
            self.num_missed += not self.num_held[category]

    def fill(self) -> None:
        """Hold out more groups until each class, rarest first, and the whole have their share."""
        for category in sorted(self.groups, key=lambda c: (len(self.groups[c]), c)):
            self._take(category, round(self.share * len(self.groups[category])), self.total)
        for group in self.classes:
            if self.size < self.total:
                self._hold_out(group)

    def _take(self, category: int, wanted: int, total: int) -> None:
        """Hold out groups of a class until it has `wanted`, or `total` images are held out."""
        for group in self.groups[category]:
            if self.num_held[category] >= wanted or self.size >= total:
                return
            self._hold_out(group)

    def _hold_out(self, group: str) -> None:
        if group not in self.val and group not in self.pinned:
            self.val.add(group)
            self.size += self.sizes[group]
            for category in self.classes[group]:
                self.num_held[category] += 1
                self._pin_last(category)

    def _pin_last(self, category: int) -> None:
        """Keep a class's last training group from being held out."""
        if len(self.groups[category]) - self.num_held[category] == 1:
            last = next(group for group in self.groups[category] if group not in self.val)
            if last not in self.pinned:
                self.pinned.add(last)
                for other in self.classes[last]:
                    self.num_free[other] -= 1
