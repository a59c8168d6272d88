"""Which of a dataset's classes are taught, and which of those are completely labelled in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..data import Dataset, class_key
from ..errors import InputError
from .datasets import labelled_classes, require_classes

__all__ = ["ClassChoice", "choose_classes"]


class ClassChoice(NamedTuple):
    """The part that each class plays. Those that the model has are spelt as it has them."""

    new: list[str]  # The model does not have them yet.
    known: list[str]  # The model has them, and the data has boxes of them or is free of them.
    ignored: list[str]  # In the data, but not chosen or without a box.
    partial: list[str]  # New or known, but an object with no box may be one of them too.


def choose_classes(
    dataset: Dataset,
    source: str | Path,
    old_classes: Sequence[str],
    classes: Sequence[str] | None = None,
    complete: Sequence[str] = (),
    partial: Sequence[str] = (),
) -> ClassChoice:
    """Decide what a dataset teaches. By default, a class with a box is completely labelled.

    Args:
        dataset: the training data.
        source: its path, for messages.
        old_classes: those that the model has.
        classes: those whose labels to use, in this order; by default all that have a box.
        complete: classes that are completely labelled, even with no box at all.
        partial: classes of which only some objects are labelled.
    """
    boxed, old = _keys(labelled_classes(dataset)), _keys(old_classes)
    spelling = _keys([*old_classes, *dataset.class_names])
    require_classes(classes or (), dataset.class_names, "--classes")
    wanted = _keys(classes or dataset.class_names)
    empty = [repr(name) for key, name in wanted.items() if key not in boxed]
    if (classes and empty) or not (boxed or complete):
        hint = " If its images show none of a known class, pass --complete." * bool(
            old and not boxed
        )
        raise InputError(
            f"{source} has no box to learn {', '.join(empty) or 'a class'} from.{hint}"
        )
    chosen = [key for key in wanted if key in boxed]

    for key, name in _keys(partial).items():
        if key in _keys(complete):
            raise InputError(f"{name!r} cannot be both --complete and --partial.")
        if key not in chosen:
            raise InputError(f"--partial: no box of {name!r} is trained on in {source}.")
    for key, name in _keys(complete).items():
        if key in boxed and key not in chosen:
            raise InputError(f"--complete: {source} has boxes of {name!r}, which --classes omits.")
        if key not in old and key not in chosen:
            raise InputError(f"--complete: {name!r} is no class of the model, and has no box.")
    taught = {*chosen, *_keys(complete)}
    return ClassChoice(
        new=[spelling[key] for key in chosen if key not in old],
        known=[name for key, name in old.items() if key in taught],
        ignored=[name for name in dataset.class_names if class_key(name) not in taught],
        partial=[spelling[key] for key in _keys(partial)],
    )


def _keys(names: Sequence[str]) -> dict[str, str]:
    """Return each name's first spelling by its `class_key`, in their order."""
    spelling: dict[str, str] = {}
    for name in names:
        spelling.setdefault(class_key(name), name)
    return spelling
