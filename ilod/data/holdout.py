"""Holding out a validation share from data that came without one."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..errors import InputError
from .readers.dataset import Record

__all__ = ["hold_out", "source_picture"]

# Roboflow exports a.png as a_png.rf.<hash>.jpg, and turns the dots to dashes if that is uploaded.
_COPY = re.compile(
    r"(.+?)(?:_(jpe?g|png|bmp|webp|tiff?))?(?:\.rf\.\w|-rf-[0-9a-f]{32})", re.IGNORECASE
)
_BACKGROUND = -1
_ATTEMPTS = 20


def source_picture(file_name: str) -> str:
    """The same key for a picture and all of Roboflow's augmented copies of it in its folder."""
    folder, name = os.path.split(file_name)
    if match := _COPY.match(name):
        return os.path.join(folder, ".".join(filter(None, match.groups())))
    return file_name


def hold_out(
    records: Sequence[Record], share: float, seed: int
) -> tuple[list[Record], list[Record]]:
    """Split `records` into (train, val), each sorted by file name.

    About `share` of each class's pictures, and of the background pictures, go to val. A class
    never loses its last training picture. One with two pictures or more is on both sides, unless
    other rare classes in the same pictures forbid it. Copies of a picture count once and stay
    together; difficult and crowd boxes do not count, since they are neither taught nor scored.
    """
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, not {share}.")
    classes: dict[str, set[int]] = defaultdict(set)
    for record in records:
        classes[source_picture(record["file_name"])].update(
            annotation["category_id"]
            for annotation in record["annotations"]
            if not (annotation.get("difficult") or annotation.get("iscrowd"))
        )

    # Putting every class on both sides is set splitting, which has no fast exact method.
    best = _Draw(classes, f"{seed}")
    for attempt in range(1, _ATTEMPTS):
        if best.unserved:
            best = min(best, _Draw(classes, f"{seed}/{attempt}"), key=lambda draw: draw.unserved)
    best.fill(share)

    train: list[Record] = []
    val: list[Record] = []
    for record in sorted(records, key=lambda r: (r["file_name"], str(r.get("image_id")))):
        (val if source_picture(record["file_name"]) in best.val else train).append(record)
    return train, val


class _Draw:
    """One seeded choice of validation pictures, which starts with one for each class."""

    def __init__(self, classes: dict[str, set[int]], seed: str) -> None:
        def rank(picture: str) -> tuple[bytes, str]:
            # Only the base name counts, so moving the data set keeps the split.
            name = os.fsencode(f"{seed}:{os.path.basename(picture)}")
            return hashlib.sha256(name).digest(), picture

        self.classes = {key: classes[key] or {_BACKGROUND} for key in sorted(classes, key=rank)}
        self.pictures: dict[int, list[str]] = defaultdict(list)
        for picture, present in self.classes.items():
            for category in present:
                self.pictures[category].append(picture)
        self.val: set[str] = set()
        self.pinned: set[str] = set()  # Each is the last training picture of some class.
        self.held: Counter[int] = Counter()
        self.free = {category: len(pictures) for category, pictures in self.pictures.items()}
        for category in self.pictures:
            self._pin_last(category)

        self.unserved = 0
        waiting = {category for category, found in self.pictures.items() if len(found) > 1}
        waiting.discard(_BACKGROUND)
        while waiting:
            category = min(waiting, key=lambda c: (self.free[c], c))  # The least choice first.
            waiting.remove(category)
            self._take(category, 1, len(self.classes))
            self.unserved += not self.held[category]

    def fill(self, share: float) -> None:
        """Bring each class up to its share, rarest first, then the whole up to its own."""
        total = round(share * len(self.classes))
        for category in sorted(self.pictures, key=lambda c: (len(self.pictures[c]), c)):
            self._take(category, round(share * len(self.pictures[category])), total)
        for picture in self.classes:
            if len(self.val) < total:
                self._hold(picture)

    def _take(self, category: int, wanted: int, total: int) -> None:
        for picture in self.pictures[category]:
            if self.held[category] >= wanted or len(self.val) >= total:
                return
            self._hold(picture)

    def _hold(self, picture: str) -> None:
        if picture not in self.val and picture not in self.pinned:
            self.val.add(picture)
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
