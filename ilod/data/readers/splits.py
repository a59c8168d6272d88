"""A dataset's splits, and the choice of those to train and validate on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ...errors import InputError
from .collector import Collector

__all__ = ["WHOLE", "Layout", "Part", "Splits", "is_split_folder", "role"]

WHOLE = ""  # The name of the only part of a dataset that has no splits.

_WORDS = (
    r"(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:id(?:ation)?)?|eval)|(?P<test>test(?:ing)?)"
)
_IN_NAME = re.compile(rf"(?<![a-z])(?:{_WORDS})(?:set)?(?![a-z])")
_FOLDER = re.compile(rf"(?:{_WORDS})[-_ ]?(?:\d+|set|data|images)?")


def role(name: str) -> str | None:
    """Return "train", "trainval", "val" or "test" if a split's name says so, and otherwise None."""
    match = _IN_NAME.search(name.lower())
    return match.lastgroup if match else None


def is_split_folder(name: str) -> bool:
    """Return whether a folder's whole name is that of a split, such as valid or train2017."""
    return _FOLDER.fullmatch(name.lower()) is not None


@dataclass(frozen=True)
class Splits:
    """The splits of a dataset, and the two to use by default, which share no image.

    Attributes:
        names: all the splits that were found.
        train: the one to train on, or None if there are no splits or none is meant for that.
        val: the one to validate on, or None.
        note: why `val` is None although the dataset has a split for validation.
    """

    names: list[str]
    train: str | None
    val: str | None
    note: str | None = None


class Part(Protocol):
    """One split in one format."""

    def members(self) -> set[str]:
        """Return the path of each image or of its annotation, without opening any image."""

    def is_labelled(self) -> bool:
        """Return whether any image has an object."""

    def read(self, collector: Collector) -> None:
        """Add the split's classes, images and problems to `collector`."""


@dataclass(frozen=True)
class Layout:
    """A dataset that has been recognised but not yet read.

    Attributes:
        format: "voc", "coco" or "yolo".
        root: the dataset's folder.
        parts: the splits by name. A dataset without splits has the single key `WHOLE`.
    """

    format: str
    root: str
    parts: Mapping[str, Part]

    @property
    def names(self) -> list[str]:
        """The names of the splits."""
        return [name for name in self.parts if name != WHOLE]

    def only(self, name: str) -> "Layout":
        """Return a layout that has one of the splits alone."""
        return Layout(self.format, self.root, {name: self.parts[name]})

    def match(self, split: str) -> str | None:
        """Return the split of this name in any case, or the only one with its role, or None."""
        if split in self.names:
            return split
        found = [name for name in self.names if name.lower() == split.lower()]
        if not found and re.fullmatch(_WORDS, split.lower()):
            found = [name for name in self.names if role(name) == role(split)]
        return found[0] if len(found) == 1 else None

    def select(self, split: str | None) -> str:
        """Return the key in `parts` of a split, by default of the one to train on, or raise."""
        name = self._training() if split is None else self.match(split)
        if name is None:
            wanted = "training split" if split is None else f"split {split!r}"
            found = ", ".join(self.names) or "none"
            raise InputError(f"{self.root}: there is no {wanted}. Splits found: {found}.")
        return name

    def splits(self) -> Splits:
        """Choose the splits to train and validate on."""
        train = self._training()
        offered = [x for x in map(self._with_role, ("val", "test")) if x and x != train]
        if not (train and offered):
            return Splits(self.names, train or None, None)
        labelled = next((name for name in offered if self.parts[name].is_labelled()), None)
        val, note = labelled or offered[0], None
        if not (members := self.parts[val].members()) or not labelled:
            note = f"{val} has no {'labels' if members else 'images'}"
        elif shared := len(members & self.parts[train].members()):
            note = f"{shared} of the {len(members)} images of {val} are in {train} too"
        return Splits(self.names, train, None if note else val, note)

    def _training(self) -> str | None:
        if len(self.parts) == 1:
            return next(iter(self.parts))
        # Without a val, `train` would leave the rest of `trainval` unused.
        first, second = ("train", "trainval") if self._with_role("val") else ("trainval", "train")
        others = [name for name in self.names if role(name) is None]
        only_other = others[0] if len(others) == 1 else None
        return self._with_role(first) or self._with_role(second) or only_other

    def _with_role(self, wanted: str) -> str | None:
        """Return the shortest name with a role. Of train2014 and train2017, the later wins."""
        names = [name for name in self.names if role(name) == wanted]
        return max(names, key=lambda name: (-len(name), name), default=None)
