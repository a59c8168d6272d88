"""What a data set's splits are, and which of them train and validate."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ...errors import InputError
from .collector import Collector

__all__ = ["WHOLE", "Layout", "Part", "Splits", "is_split_folder", "role"]

WHOLE = ""  # The name of the only part of a data set that has no splits.

_WORDS = (
    r"(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:id(?:ation)?)?|eval)|(?P<test>test(?:ing)?)"
)
_IN_NAME = re.compile(rf"(?<![a-z])(?:{_WORDS})(?:set)?(?![a-z])")
_FOLDER = re.compile(rf"(?:{_WORDS})[-_ ]?(?:\d+|set|data|images)?")


def role(name: str) -> str | None:
    """Which of train, trainval, val and test a split's name says that it is."""
    match = _IN_NAME.search(name.lower())
    return match.lastgroup if match else None


def is_split_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name.lower()) is not None


@dataclass(frozen=True)
class Splits:
    """The splits found, and the two to use by default, which share no picture.

    `note` says why `val` is None although the data set has a split for validation.
    """

    names: list[str]
    train: str | None
    val: str | None
    note: str | None = None


class Part(Protocol):
    """One split in one format."""

    def members(self) -> set[str]:
        """The path of each picture or of its annotation, found without opening a picture."""

    def is_labelled(self) -> bool:
        """Whether any image has an object."""

    def read(self, collector: Collector) -> None: ...


@dataclass(frozen=True)
class Layout:
    """A data set that has been recognised but not yet read."""

    format: str
    root: str
    parts: Mapping[str, Part]

    @property
    def names(self) -> list[str]:
        return [name for name in self.parts if name != WHOLE]

    def only(self, name: str) -> "Layout":
        return Layout(self.format, self.root, {name: self.parts[name]})

    def match(self, split: str) -> str | None:
        """The split of that name in any case, else the only one that `val`, say, can mean."""
        if split in self.names:
            return split
        found = [name for name in self.names if name.lower() == split.lower()]
        if not found and re.fullmatch(_WORDS, split.lower()):
            found = [name for name in self.names if role(name) == role(split)]
        return found[0] if len(found) == 1 else None

    def select(self, split: str | None) -> str:
        """The key in `parts` of the split asked for; by default, of the one to train on."""
        name = self._training() if split is None else self.match(split)
        if name is None:
            wanted = "training split" if split is None else f"split {split!r}"
            found = ", ".join(self.names) or "none"
            raise InputError(f"{self.root}: there is no {wanted}. Splits found: {found}.")
        return name

    def splits(self) -> Splits:
        train = self._training()
        offered = [x for x in map(self._with_role, ("val", "test")) if x and x != train]
        if not (train and offered):
            return Splits(self.names, train or None, None)
        val = next((name for name in offered if self.parts[name].is_labelled()), offered[0])
        members = self.parts[val].members()
        if not (members and self.parts[val].is_labelled()):
            note = f"{val} has no {'labels' if members else 'pictures'}"
            return Splits(self.names, train, None, note)
        if shared := len(members & self.parts[train].members()):
            note = f"{shared} of the {len(members)} pictures of {val} are in {train} too"
            return Splits(self.names, train, None, note)
        return Splits(self.names, train, val)

    def _training(self) -> str | None:
        if len(self.parts) == 1:
            return next(iter(self.parts))
        # Without a val, `train` would leave the rest of `trainval` unused.
        first, second = ("train", "trainval") if self._with_role("val") else ("trainval", "train")
        others = [name for name in self.names if role(name) is None]
        only_other = others[0] if len(others) == 1 else None
        return self._with_role(first) or self._with_role(second) or only_other

    def _with_role(self, wanted: str) -> str | None:
        """The plainest name with that role; of train2014 and train2017, the later."""
        names = [name for name in self.names if role(name) == wanted]
        return max(names, key=lambda name: (-len(name), name), default=None)
