"""Finding and reading the datasets, images and videos that a user gives to a command."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ..data import IMAGE_SUFFIXES, Dataset, class_key, find_splits, load_dataset
from ..data.identity import duplicate_groups
from ..data.protocol import is_ordinary
from ..data.readers.dataset import Record
from ..data.readers.folders import Folders
from ..data.readers.images import image_size
from ..data.seen import Seen
from ..errors import InputError, NoDataset
from ..utils.console import say

__all__ = [
    "find_files",
    "labelled_classes",
    "leave_out_seen",
    "list_images",
    "load_for_testing",
    "load_labels",
    "load_or_list",
    "renamed",
    "require_classes",
    "with_groups",
]

logger = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 3


def load_labels(path: str | Path, split: str | None) -> Dataset:
    """Read a split of a dataset, and warn of each kind of problem in its annotations."""
    dataset = load_dataset(path, split)
    for kind, count in Counter(problem.kind for problem in dataset.problems).items():
        files = [Path(x.file).name for x in dataset.problems if x.kind == kind][:_PROBLEMS_SHOWN]
        more = "; `ilod inspect` lists them all" if count > _PROBLEMS_SHOWN else ""
        logger.warning("%s: %d x %s (%s%s).", path, count, kind, ", ".join(files), more)
    return dataset


def list_images(path: str | Path) -> Dataset:
    """Return the images at a path as a dataset with no classes."""
    sizes = {str(file): image_size(file) for file in find_files([path], IMAGE_SUFFIXES)}
    records = [
        {"file_name": name, "image_id": name, "width": w, "height": h, "annotations": []}
        for name, (w, h) in sizes.items()
    ]
    return Dataset([], records, [], "images", Path(path), None)


def load_or_list(path: str | Path) -> Dataset:
    """Read a dataset's training split or, from a folder that holds no dataset, its images."""
    try:
        return load_labels(path, None)
    except NoDataset:
        return list_images(path)


def renamed(dataset: Dataset, rename: Mapping[str, str]) -> Dataset:
    """Return a dataset with its classes renamed. Classes that take the same name are merged."""
    names = {class_key(old): new.strip() for old, new in rename.items()}
    return replace(dataset, class_names=[names.get(class_key(x), x) for x in dataset.class_names])


def load_for_testing(path: str | Path, split: str | None, rename: Mapping[str, str]) -> Dataset:
    """Read and rename a split: by default the validation split, or else the only one."""
    return renamed(load_labels(path, split or find_splits(path).val), rename)


def require_classes(wanted: Iterable[str], present: Sequence[str], option: str) -> None:
    """Raise an `InputError` that names `option` if a wanted class is not in the data."""
    keys = set(map(class_key, present))
    if unknown := [name for name in wanted if class_key(name) not in keys]:
        raise InputError(f"{option}: the data has no class {unknown[0]!r}. It has {list(present)}.")


def labelled_classes(dataset: Dataset) -> list[str]:
    """Return the classes that have a box which is neither difficult nor a crowd."""
    boxes = (box for record in dataset.records for box in record["annotations"])
    indices = {box["category_id"] for box in boxes if is_ordinary(box)}
    keys = {class_key(dataset.class_names[index]) for index in indices}
    return [name for name in dataset.class_names if class_key(name) in keys]


def leave_out_seen(dataset: Dataset, seen: Seen) -> Dataset:
    """Return a dataset without the images that a model was trained on, and say how many go."""
    records = list(compress(dataset.records, ~seen.among(dataset.records)))
    if records and (count := len(dataset.records) - len(records)):
        say(f"Not scoring {count} images that the model was trained on, or their near-duplicates.")
    return replace(dataset, records=records)


def with_groups(records: Sequence[Record]) -> list[Record]:
    """Give each record its "group" of near-duplicates, which confidence intervals count once."""
    groups = duplicate_groups(records)
    return [record | {"group": group} for record, group in zip(records, groups, strict=True)]


def find_files(paths: Sequence[str | Path], suffixes: tuple[str, ...]) -> dict[Path, Path]:
    """Find the files of some kinds. ilod's outputs are left out of a folder that has others.

    Args:
        paths: files, and folders to search at any depth.
        suffixes: the lower-case endings of the names.

    Returns:
        Each file, with its path relative to the folder that all of `paths` have in common.
    """
    files, roots = [], []
    for given in paths:
        path = Path(os.path.abspath(Path(given).expanduser()))
        if not path.exists():
            raise InputError(f"{given}: no such file or folder.")
        names, folders = [str(path)], Folders()
        if path.is_dir():
            names = folders.inputs(str(path), suffixes) or list(folders.walk(str(path), suffixes))
        if not (usable := sorted(x for x in map(Path, names) if x.suffix.lower() in suffixes)):
            raise InputError(f"{given}: found no file that ends in {', '.join(suffixes)}.")
        files += usable
        roots.append(path if path.is_dir() else path.parent)
    root = os.path.commonpath(roots)
    return {file: file.relative_to(root) for file in files}
