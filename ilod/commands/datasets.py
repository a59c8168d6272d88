"""A user's data set, read for a command: classes renamed, and problems told."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ..data import Dataset, class_key, find_splits, load_dataset
from ..data.identity import duplicate_groups
from ..data.protocol import is_ordinary
from ..data.readers.dataset import Record
from ..data.seen import Seen
from ..errors import InputError
from ..utils.console import say

__all__ = [
    "box_counts",
    "labelled_classes",
    "leave_out_seen",
    "load_for_testing",
    "load_labels",
    "renamed",
    "require_classes",
    "with_groups",
]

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


def labelled_classes(dataset: Dataset) -> list[str]:
    """Return the classes that have an ordinary box."""
    counts = box_counts(dataset)
    return [name for name in dataset.class_names if counts[class_key(name)]]


def leave_out_seen(dataset: Dataset, seen: Seen) -> Dataset:
    """Return a dataset without the images that a model was trained on, and say how many go."""
    records = list(compress(dataset.records, ~seen.among(dataset.records)))
    if records and (count := len(dataset.records) - len(records)):
        say(
            f"Not scoring {count} images that the model was trained on, or near-duplicates of such."
        )
    return replace(dataset, records=records)


def with_groups(records: Sequence[Record]) -> list[Record]:
    """Give each record its "group" of near-duplicates, which confidence intervals count once."""
    groups = duplicate_groups(records)
    return [record | {"group": group} for record, group in zip(records, groups, strict=True)]


def box_counts(dataset: Dataset) -> Counter[str]:
    """The number of ordinary boxes, by `class_key`."""
    keys = list(map(class_key, dataset.class_names))
    boxes = (box for record in dataset.records for box in record["annotations"])
    return Counter(keys[box["category_id"]] for box in boxes if is_ordinary(box))
