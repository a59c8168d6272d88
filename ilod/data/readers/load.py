"""Recognising a dataset from a path, and reading it."""

import math
import os
from pathlib import Path

from ...errors import InputError, NoDataset
from ...utils.bulk import gc_paused
from . import coco, voc, yolo
from .collector import Collector
from .dataset import Dataset
from .folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folders, stem, suffix
from .splits import Layout, Splits, is_split_folder, role

__all__ = ["find_splits", "load_dataset"]

_DEPTH = 3  # Levels searched below and above a path, enough for download/VOCdevkit/VOC2007.
_INNER_FOLDERS = (*IMAGE_FOLDERS, *LABEL_FOLDERS, "imagesets", "main")
_EXPECTED = "Expected VOC XML files, a COCO JSON file or a YOLO data.yaml"


def load_dataset(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    require_images: bool = True,
    masks: bool = True,
) -> Dataset:
    """Read one split of a VOC, COCO or YOLO dataset.

    Args:
        path: the dataset's folder or one that holds it, its JSON or YAML file, or a split's own
            folder or list file.
        split: by default the training split, or everything if there are no splits.
        require_images: if False, an image may be missing when its annotation gives its size.
        masks: if False, segmentations are left out, which is much faster for a large COCO file.

    Returns:
        The split's class names and records, and the problems that were repaired.

    Raises:
        InputError: naming the file and the cause, if the dataset cannot be read reliably.
    """
    layout = _recognise(path)
    name = layout.select(split)
    collector = Collector(require_images, masks)
    with gc_paused():
        layout.parts[name].read(collector)
    if not collector.records:
        raise InputError(f"{path}: {f'split {name}' if name else 'the dataset'} has no images.")
    extents = (max(x["bbox"]) for record in collector.records for x in record["annotations"])
    if layout.format != "yolo" and max(extents, default=math.inf) <= 2:
        raise InputError(f"{path}: every box lies in the first 2 pixels; give boxes in pixels.")
    content = collector.class_names, collector.records, collector.problems
    return Dataset(*content, layout.format, Path(layout.root), name or None)


def find_splits(path: str | os.PathLike[str]) -> Splits:
    """Return the splits of the dataset at `path`, and the two to train and validate on."""
    return _recognise(path).splits()


def _recognise(given: str | os.PathLike[str]) -> Layout:
    path, folders = os.path.abspath(os.path.expanduser(given)), Folders()
    if not os.path.exists(path):
        raise InputError(f"{given}: no such file or folder.")
    if not os.path.isdir(path):
        return _from_file(path, folders)
    layout = _from_inside(path, folders) or _at_root(path, folders) or _in_subfolders(path, folders)
    if layout is None:
        raise NoDataset(f"{given}: no dataset found. {_EXPECTED}.")
    return layout


def _at_root(folder: str, folders: Folders) -> Layout | None:
    """Return the layout of the dataset whose root is `folder`, if there is one."""
    return (
        voc.find_listed(folder, folders)
        or yolo.find(folder, folders)
        or coco.find(folder, folders)
        or (voc.find_unlisted(folder, folders) if voc.has_xml(folder, folders) else None)
        or yolo.find_by_class_list(folder, folders)
    )


def _from_file(file: str, folders: Folders) -> Layout:
    if suffix(file) == ".json":
        return coco.from_file(file, folders)
    if suffix(file) in yolo.CONFIG_SUFFIXES:
        return yolo.from_config(file, folders)
    if suffix(file) == ".txt":
        folder = os.path.dirname(file)
        layout = _from_inside(folder, folders) or _at_root(folder, folders)
        if layout and (name := layout.match(stem(file))):
            return layout.only(name)
    advice = "Unpack it first" if suffix(file) in (".zip", ".tar", ".gz", ".tgz") else _EXPECTED
    raise InputError(f"{file}: not a dataset. {advice}, and give the folder.")


def _from_inside(folder: str, folders: Folders) -> Layout | None:
    """Return the layout of the dataset that a folder such as valid/images/ is part of.

    If the way up leads through a split's folder, the layout has that split only.
    """
    split, start = None, folder
    for _ in range(_DEPTH):
        folder, name = os.path.split(folder)
        if is_split_folder(name) and split is None:
            split = name
        elif name.lower() not in _INNER_FOLDERS:
            return None
        # A dataset in the given folder comes before its parent's, unless VOC split files list it.
        layout = None if split else voc.find_listed(folder, folders)
        if layout is None and _at_root(start, folders):
            return None
        if layout := layout or _at_root(folder, folders):
            if split is None:
                return layout
            for part in sorted(layout.parts, key=lambda part: role(part) != role(split or "")):
                paths = layout.parts[part].members()
                if any(split in path.removeprefix(folder).split(os.sep) for path in paths):
                    return layout.only(part)
    return None


def _in_subfolders(folder: str, folders: Folders) -> Layout | None:
    """Return the layout of the one dataset under `folder`. Several datasets are refused."""
    level = [folder]
    for _ in range(_DEPTH):
        level = [child for parent in level for child in folders.subfolders(parent)]
        found = [layout for child in level if (layout := _at_root(child, folders))]
        if len(found) == 1:
            return found[0]
        if any(layout.format != "voc" or layout.names for layout in found):
            roots = [layout.root for layout in found]
            listed = ", ".join(roots[:5]) + (", ..." if len(roots) > 5 else "")
            raise InputError(f"{folder}: it holds {len(roots)} datasets; give one: {listed}.")
        if found:  # Batches of XML files, each in its own folder, are one dataset.
            return voc.find_unlisted(folder, folders)
    has_xml = any(folders.files(home, voc.XML) for home in folders.below(folder, 1))
    return voc.find_unlisted(folder, folders) if has_xml else None
