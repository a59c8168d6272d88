"""Recognising a data set from a path, and reading it."""

import gc
import os
from itertools import chain
from pathlib import Path

from ...errors import InputError
from . import coco, voc, yolo
from .collector import Collector
from .dataset import Dataset
from .folders import LABEL_FOLDERS, PICTURE_FOLDERS, Folders, stem, suffix
from .splits import Layout, Splits, is_split_folder, role

__all__ = ["find_splits", "load_dataset"]

_DEPTH = 3  # Levels searched below and above a path, enough for download/VOCdevkit/VOC2007.
_INNER_FOLDERS = (*PICTURE_FOLDERS, *LABEL_FOLDERS, "imagesets", "main")
_EXPECTED = "Expected VOC XML files, a COCO JSON file or a YOLO data.yaml"


def load_dataset(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    require_images: bool = True,
    masks: bool = True,
) -> Dataset:
    """Read one split of a VOC, COCO or YOLO data set, or raise `InputError`.

    Args:
        path: the data set's folder or one that holds it, its JSON or YAML file, or a split's
            own folder or list.
        split: by default the training split, or everything if there are no splits.
        require_images: if False, a picture may be missing when its annotation gives its size.
        masks: if False, segmentations are left out, which is much faster for a large COCO file.
    """
    layout = _recognise(path)
    name = layout.select(split)
    collector, collecting = Collector(require_images, masks), gc.isenabled()
    gc.disable()  # Records hold no cycles, and looking for some takes a third of the time.
    try:
        layout.parts[name].read(collector)
    finally:
        (gc.enable if collecting else gc.disable)()
    if not collector.records:
        raise InputError(f"{path}: {f'split {name}' if name else 'the data set'} has no pictures.")
    if layout.format != "yolo":
        _check_units(collector, path)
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


def _check_units(collector: Collector, path: str | os.PathLike[str]) -> None:
    boxes = (a["bbox"] for record in collector.records for a in record["annotations"])
    if (first := next(boxes, None)) and all(max(box) <= 2 for box in chain([first], boxes)):
        raise InputError(f"{path}: every box lies in the first 2 pixels; give boxes in pixels.")


def _recognise(given: str | os.PathLike[str]) -> Layout:
    path, folders = os.path.abspath(os.path.expanduser(given)), Folders()
    if not os.path.exists(path):
        raise InputError(f"{given}: no such file or folder.")
    if not os.path.isdir(path):
        return _from_file(path, folders)
    layout = _from_inside(path, folders) or _at(path, folders) or _below(path, folders)
    if layout is None:
        raise InputError(f"{given}: no data set found. {_EXPECTED}.")
    return layout


def _at(folder: str, folders: Folders) -> Layout | None:
    """The data set whose root is `folder`."""
    return (
        voc.find_listed(folder, folders)
        or yolo.find(folder, folders)
        or coco.find(folder, folders)
        or (voc.find_loose(folder, folders) if voc.has_xml(folder, folders) else None)
        or yolo.find_bare(folder, folders)
    )


def _from_file(file: str, folders: Folders) -> Layout:
    if suffix(file) == ".json":
        return coco.from_file(file, folders)
    if suffix(file) in yolo.CONFIG_SUFFIXES:
        return yolo.from_config(file, folders)
    if suffix(file) == ".txt":
        folder = os.path.dirname(file)
        layout = _from_inside(folder, folders) or _at(folder, folders)
        if layout and (name := layout.match(stem(file))):
            return layout.only(name)
    advice = "Unpack it first" if suffix(file) in (".zip", ".tar", ".gz", ".tgz") else _EXPECTED
    raise InputError(f"{file}: not a data set. {advice}, and give the folder.")


def _from_inside(folder: str, folders: Folders) -> Layout | None:
    """The data set that a folder such as Annotations/ or valid/images/ is part of.

    If the way up leads through a split's folder, only that split is returned.
    """
    split, start = None, folder
    for _ in range(_DEPTH):
        folder, name = os.path.split(folder)
        if is_split_folder(name) and split is None:
            split = name
        elif name.lower() not in _INNER_FOLDERS:
            return None
        # What a folder holds itself counts before what its parent does, bar VOC's split files.
        layout = None if split else voc.find_listed(folder, folders)
        if layout is None and _at(start, folders):
            return None
        if layout := layout or _at(folder, folders):
            if split is None:
                return layout
            for part in sorted(layout.parts, key=lambda part: role(part) != role(split or "")):
                inside = (
                    m.removeprefix(folder).split(os.sep) for m in layout.parts[part].members()
                )
                if any(split in path for path in inside):
                    return layout.only(part)
    return None


def _below(folder: str, folders: Folders) -> Layout | None:
    """The one data set in a folder's subfolders."""
    level = [folder]
    for _ in range(_DEPTH):
        level = [child for parent in level for child in folders.subfolders(parent)]
        found = [layout for child in level if (layout := _at(child, folders))]
        if len(found) == 1:
            return found[0]
        if any(layout.format != "voc" or layout.names for layout in found):
            roots = [layout.root for layout in found]
            listed = ", ".join(roots[:5]) + (", ..." if len(roots) > 5 else "")
            raise InputError(f"{folder}: it holds {len(roots)} data sets; give one: {listed}.")
        if found:  # Batches of XML files, each in its own folder, are one data set.
            return voc.find_loose(folder, folders)
    has_xml = any(folders.files(home, voc.XML) for home in folders.below(folder, 1))
    return voc.find_loose(folder, folders) if has_xml else None
