"""Recognising a data set from a path, and reading it."""

import os
from pathlib import Path

from ...errors import InputError
from . import voc
from .collector import Collector
from .dataset import Dataset
from .folders import Folders
from .splits import Layout, Splits

__all__ = ["find_splits", "load_dataset"]


def load_dataset(
    path: str | os.PathLike[str], split: str | None = None, *, require_images: bool = True
) -> Dataset:
    """Read one split of a data set; by default the one to train on."""
    layout = _recognise(path)
    name = layout.select(split)
    collector = Collector(require_images)
    layout.parts[name].read(collector)
    return Dataset(
        collector.class_names,
        collector.records,
        collector.problems,
        layout.format,
        Path(layout.root),
        name or None,
    )


def find_splits(path: str | os.PathLike[str]) -> Splits:
    """The splits of a data set, and the two to train and validate on by default."""
    return _recognise(path).splits()


def _recognise(given: str | os.PathLike[str]) -> Layout:
    path, folders = os.path.abspath(given), Folders()
    for root in [path, *folders.subfolders(path)]:
        if layout := voc.find_listed(root, folders):
            return layout
    if voc.has_xml(path, folders):
        return voc.find_loose(path, folders)
    raise InputError(f"{path}: no data set found.")
