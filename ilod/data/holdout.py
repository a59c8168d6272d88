"""Holding out a validation share from data that came without one."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from ..errors import InputError
from .identity import duplicate_groups, source_image
from .protocol import is_ordinary
from .readers.dataset import Record

__all__ = ["hold_out", "source_image"]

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
    draw = partial(_Draw, classes, Counter(groups), pinned, share)

    # Putting every class on both sides is set splitting, which has no fast exact method.
    best = draw(f"{seed}")
    for attempt in range(1, _ATTEMPTS):
        if best.unserved:
            best = min(best, draw(f"{seed}/{attempt}"), key=lambda one: one.unserved)
    best.fill()

    train: list[Record] = []
    val: list[Record] = []
    for group, record in zip(groups, records, strict=True):
        (val if group in best.val else train).append(record)
    return train, val


class _Draw:
    """One seeded choice of validation pictures, which starts with one for each class."""

    def __init__(
        self,
        classes: dict[str, set[int]],
        sizes: Counter[str],
        pinned: set[str],
        share: float,
        seed: str,
    ) -> None:
        """The first three are by group of near-duplicates, and `sizes` count its images."""
        self.sizes, self.share, self.size = sizes, share, 0
        self.total = round(share * sizes.total())

        def rank(picture: str) -> tuple[bool, bytes, str]:
            # Only the base name counts, so moving the data set keeps the split.
            name = os.fsencode(f"{seed}:{os.path.basename(picture)}")
            return sizes[picture] > max(2 * self.total, 1), hashlib.sha256(name).digest(), picture

        self.classes = {key: classes[key] or {_BACKGROUND} for key in sorted(classes, key=rank)}
        self.pictures: dict[int, list[str]] = defaultdict(list)
        for picture, present in self.classes.items():
            for category in present:
                self.pictures[category].append(picture)
        self.val: set[str] = set()
        self.pinned = set(pinned)  # Each is to be kept, or is the last training image of a class.
        self.held: Counter[int] = Counter()
        self.free = {category: len(set(own) - pinned) for category, own in self.pictures.items()}
        for category in self.pictures:
            self._pin_last(category)

        self.unserved = 0
        waiting = {category for category, found in self.pictures.items() if len(found) > 1}
        waiting.discard(_BACKGROUND)
        while waiting:
            category = min(waiting, key=lambda c: (self.free[c], c))  # The least choice first.
            waiting.remove(category)
            self._take(category, 1, sizes.total())
            self.unserved += not self.held[category]

    def fill(self) -> None:
        """Bring each class up to its share, rarest first, then the whole up to its own."""
        for category in sorted(self.pictures, key=lambda c: (len(self.pictures[c]), c)):
            self._take(category, round(self.share * len(self.pictures[category])), self.total)
        for picture in self.classes:
            if self.size < self.total:
                self._hold(picture)

    def _take(self, category: int, wanted: int, total: int) -> None:
        for picture in self.pictures[category]:
            if self.held[category] >= wanted or self.size >= total:
                return
            self._hold(picture)

    def _hold(self, picture: str) -> None:
        if picture not in self.val and picture not in self.pinned:
            self.val.add(picture)
            self.size += self.sizes[picture]
            for category in self.classes[picture]:
                self.held[category] += 1
                self._pin_last(category)

    def _pin_last(self, category: int) -> None:
        if len(self.pictures[category]) - self.held[category] == 1:
            last = next(picture for picture in self.pictures[category] if picture not in self.val)
            if last not in self.pinned:
                self.pinned.add(last)
                for other in self.classes[last]:
                    self.free[other] -= 1
