"""A user's data set, read for a command: classes renamed, and problems told."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..data import Dataset, class_key, find_splits, load_dataset
from ..data.protocol import is_ordinary
from ..errors import InputError

__all__ = ["box_counts", "load_for_testing", "load_labels", "renamed", "require_classes"]

logger = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 3


def load_labels(path: str | Path, split: str | None) -> Dataset:
    dataset = load_dataset(path, split)
    for kind, count in Counter(problem.kind for problem in dataset.problems).items():
        files = [Path(x.file).name for x in dataset.problems if x.kind == kind][:_PROBLEMS_SHOWN]
        more = "; `ilod inspect` lists them all" if count > _PROBLEMS_SHOWN else ""
        logger.warning("%s: %d x %s (%s%s).", path, count, kind, ", ".join(files), more)
    return dataset


def renamed(dataset: Dataset, rename: Mapping[str, str]) -> Dataset:
    """Several classes may take one name, which merges them."""
    names = {class_key(old): new.strip() for old, new in rename.items()}
    return replace(dataset, class_names=[names.get(class_key(x), x) for x in dataset.class_names])


def load_for_testing(path: str | Path, split: str | None, rename: Mapping[str, str]) -> Dataset:
    """By default the validation split, else whatever there is."""
    return renamed(load_labels(path, split or find_splits(path).val), rename)


def require_classes(wanted: Iterable[str], present: Sequence[str], option: str) -> None:
    keys = set(map(class_key, present))
    if unknown := [name for name in wanted if class_key(name) not in keys]:
        raise InputError(f"{option}: the data has no class {unknown[0]!r}. It has {list(present)}.")


def box_counts(dataset: Dataset) -> Counter[str]:
    """The number of ordinary boxes, by `class_key`."""
    keys = list(map(class_key, dataset.class_names))
    boxes = (box for record in dataset.records for box in record["annotations"])
    return Counter(keys[box["category_id"]] for box in boxes if is_ordinary(box))
