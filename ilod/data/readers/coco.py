"""The reader for COCO, which has one JSON file for each split.

pycocotools is not used here, since it loses annotations whose ids repeat or differ in type.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ...utils.console import say, track
from ...utils.text import flag, number, read_bytes, read_head, read_text
from . import segmentations
from .collector import Box, Collector
from .folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folders, stem
from .splits import WHOLE, Layout, is_split_folder, role

__all__ = ["find", "from_file"]

Entry = dict[str, Any]

_LOOKS_LIKE_COCO = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_LABELLED = re.compile(r'"annotations"\s*:\s*\[\s*\{')
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*\[\s*\[\s*[-\d][^"}]*\]')
_BOXES = re.compile(rb'"bbox"\s*:\s*\[(?![\s0.,]*\])')
_SLOW_BYTES = 2**26  # Parsing a larger file takes seconds, and cannot show its progress.
_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info", "labels")


def find(root: str, folders: Folders) -> Layout | None:
    """Return the layout of the COCO files in `root`, its annotations/ and its split folders.

    Returns:
        None if there are no such files.
    """
    files = [
        file
        for top in (root, *folders.split_folders(root).values())
        for folder in (top, *folders.named(top, LABEL_FOLDERS))
        for file in folders.files(folder, (".json",))
        if _is_coco(file)
    ]
    if any(stem(file).startswith("instances") for file in files):
        files = [file for file in files if not stem(file).startswith(_OTHER_TASKS)]
    if len(files) <= 1:
        return from_file(files[0], folders, root) if files else None
    uses = Counter(map(_split_name, files))
    parts = {}
    for file in files:
        name = _split_name(file)
        name = name if uses[name] == 1 else os.path.splitext(os.path.relpath(file, root))[0]
        parts[name] = _JsonSplit(file, folders)
    return Layout("coco", root, parts)


def from_file(file: str, folders: Folders, root: str | None = None) -> Layout:
    """Return the layout of a single COCO file. `root` is by default the file's dataset folder."""
    name = _split_name(file) if role(_split_name(file)) else WHOLE
    return Layout("coco", root or _dataset_folder(file), {name: _JsonSplit(file, folders)})


def _is_coco(file: str) -> bool:
    """Return whether a JSON file is meant as annotations, without parsing all of it."""
    head = read_head(file)
    if not head.strip():  # A failed export, which must be refused and not overlooked.
        return bool(role(stem(file)) or re.search("annotations|instances|coco", stem(file)))
    return _LOOKS_LIKE_COCO.search(head) is not None


def _dataset_folder(file: str) -> str:
    """Return the folder of a JSON file, or the one above if that is annotations/."""
    parent, name = os.path.split(folder := os.path.dirname(file))
    return parent if name.lower() in LABEL_FOLDERS else folder


def _split_name(file: str) -> str:
    name, folder = stem(file).removeprefix("instances_"), os.path.basename(_dataset_folder(file))
    return folder if is_split_folder(folder) and role(name) is None else name


class _SharedFloats(dict[str, float]):
    """A cache of parsed floats. Short coordinates repeat, so sharing them saves much memory."""

    def __missing__(self, text: str) -> float:
        return self.setdefault(text, float(text)) if len(text) < 8 else float(text)


@dataclass
class _JsonSplit:
    """The `Part` of one COCO file."""

    file: str
    folders: Folders

    def members(self) -> set[str]:
        names = list(map(self._file_name, self._by_id(self._parse(False), "images").values()))
        places = self._image_folders(names)
        return {self.folders.locate(places, name)[0] or name for name in names}

    def is_labelled(self) -> bool:
        return _LABELLED.search(read_text(self.file, "annotations")) is not None

    def read(self, collector: Collector) -> None:
        document, file = self._parse(collector.masks), self.file
        images, categories = self._by_id(document, "images"), self._by_id(document, "categories")
        classes = {}
        for key in sorted(categories, key=lambda key: (number(key) is None, number(key), key)):
            if not isinstance(name := categories[key].get("name"), str | int):
                raise InputError(f"{file}: category {key} has no name.")
            classes[key] = collector.category(str(name), file)

        boxes: dict[str, list[Box]] = {key: [] for key in images}
        entries = self._entries(document, "annotations")
        for n, entry in enumerate(track(entries, "Reading annotations", brief=True), 1):
            entries[n - 1] = document  # Frees the entry, so that the next box reuses its memory.
            entry_id = entry.get("id", n)
            where = f"annotation {n}" if entry_id == n else f"annotation {entry_id} (entry {n})"
            image, category = _id(entry.get("image_id")), _id(entry.get("category_id"))
            if category not in classes:
                raise InputError(f"{file}: category id {category} of {where} is not in categories.")
            if image in images:
                boxes[image].append(self._box(entry, where, classes[category], collector))
            else:
                detail = f"image id {image} of {where} is not in images"
                collector.report(file, "annotation without picture skipped", detail)

        places = self._image_folders(list(map(self._file_name, images.values())))
        names_by_path: dict[str, str] = {}
        for key, entry in track(images.items(), "Reading image sizes", brief=True):
            name = self._file_name(entry)
            found, moved = self.folders.locate(places, name)
            path = found or os.path.join(places[0], name.replace("\\", "/"))
            if names_by_path.setdefault(path, name) != name:
                raise InputError(f"{file}: both {names_by_path[path]} and {name} lead to {path}.")
            if moved:
                collector.report(file, "picture found elsewhere", f"{name} is {path}")
            stated = entry.get("width"), entry.get("height")
            size = collector.size(file, path, found is not None, stated, boxes[key])
            image_id = int(entry["id"]) if isinstance(entry["id"], float) else entry["id"]
            collector.add(file, image_id, path, size, boxes.pop(key))

    def _box(self, entry: Entry, where: str, category: int, collector: Collector) -> Box:
        crowd, ignore, difficult = [
            flag(value, f"{self.file}: {key} of {where}") if (value := entry.get(key)) else 0
            for key in ("iscrowd", "ignore", "difficult")
        ]
        corners, mask = self._corners(entry, where, collector), entry.get("segmentation")
        area = max(number(entry.get("area")) or 0, 0) or None
        attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry
        # The box of a mask is upright, even if the object was drawn rotated.
        rotation = number(attributes.get("rotation")) if mask in segmentations.NO_MASK else None
        optional = area, mask, _pixel_centres(entry.get("keypoints")), rotation
        return Box(where, category, corners, difficult, crowd | ignore, *optional)

    def _parse(self, masks: bool) -> Entry:
        data = read_bytes(self.file, "annotations")
        if len(data) > _SLOW_BYTES:
            say(f"Reading {self.file} ({len(data) // 2**20} MB)")
        if not masks:  # Polygons are most of a file. They stay only if some object has no box.
            stripped = _POLYGONS.sub(b'"segmentation":1', data)
            if len(_BOXES.findall(stripped)) >= stripped.count(b'"category_id"'):
                data = stripped
        text, data = read_text(self.file, data=data), b""  # Frees the bytes before parsing.
        try:
            document = json.loads(text, parse_float=_SharedFloats().__getitem__ if masks else None)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.file}: malformed or truncated JSON: {error}.") from None
        return document if isinstance(document, dict) else {}

    def _entries(self, document: Entry, key: str) -> list[Entry]:
        entries = document.get(key)
        if not isinstance(entries, list):
            raise InputError(f'{self.file}: not a COCO annotation file; it has no "{key}" list.')
        for n, entry in enumerate(entries, 1):
            if not isinstance(entry, dict):
                raise InputError(f'{self.file}: entry {n} of "{key}" is not an object.')
        return entries

    def _by_id(self, document: Entry, key: str) -> dict[str, Entry]:
        by_id: dict[str, Entry] = {}
        for n, entry in enumerate(self._entries(document, key), 1):
            value = entry.get("id")
            if not (isinstance(value, str) or _id(value).removeprefix("-").isdigit()):
                raise InputError(f'{self.file}: entry {n} of "{key}" has no usable id.')
            if by_id.setdefault(_id(value), entry) != entry:
                raise InputError(f'{self.file}: two different "{key}" have the id {value}.')
        return by_id

    def _file_name(self, image: Entry) -> str:
        name = image.get("file_name") or image.get("coco_url")  # LVIS has only the address.
        if not isinstance(name, str):
            raise InputError(f"{self.file}: image {image['id']} has no file_name.")
        return name.strip()

    def _corners(self, entry: Entry, where: str, collector: Collector) -> Sequence[float]:
        bbox, subject = entry.get("bbox"), f"{self.file}: bbox of {where}"
        if not bbox or (bbox == [0, 0, 0, 0] and entry.get("segmentation")):
            collector.report(self.file, "box taken from polygon", where)
            try:
                return segmentations.extent(entry.get("segmentation"))
            except ValueError:
                raise InputError(f"{subject} is empty, and it has no polygon or mask.") from None
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise InputError(f"{subject} is not [x, y, width, height]: {bbox}.")
        x, y, width, height = map(number, bbox)
        if x is None or y is None or width is None or height is None:
            raise InputError(f"{subject} has a value that is not finite: {bbox}.")
        is_xyxy = entry.get("bbox_mode") == 0  # The file was written from Detectron2's dicts.
        return (x, y, width, height) if is_xyxy else (x, y, x + width, y + height)

    def _image_folders(self, names: list[str]) -> list[str]:
        """Return the folders that the file `names` may be relative to, the split's own first."""
        home, split, folders = _dataset_folder(self.file), _split_name(self.file), self.folders
        split = re.sub("^(valminus)?minival", "val", split)  # The two parts of COCO's val2014.
        tops = [home, *folders.named(home, (*IMAGE_FOLDERS, "data"))]
        splits = [item for top in tops for item in folders.split_folders(top).items()]
        own = [path for top in tops for path in folders.named(top, [split.lower()])]
        own = own or [path for name, path in splits if role(name) == role(split)]
        own += [path for folder in own for path in folders.named(folder, IMAGE_FOLDERS)]
        beside = os.path.dirname(self.file)
        # For annotations/train/x.json, whose images are in images/train/.
        mirrored = folders.counterparts(beside, LABEL_FOLDERS, IMAGE_FOLDERS)
        inside = folders.named(beside, IMAGE_FOLDERS)  # In a dataset that is itself called labels/.
        places = list(
            dict.fromkeys([*own, *(inside if beside != home else ()), *tops, beside, *mirrored])
        )
        if not any(folders.locate(places, name)[0] for name in names[:10]):
            for name in (name for name in names if not folders.locate(places, name)[0]):
                if not (more := folders.holding(home, name, split)):
                    break
                places += more
        return places


def _pixel_centres(points: Any) -> Any:
    """Convert COCO's keypoints, which are pixel indices, to Detectron2's coordinates."""
    if not isinstance(points, list):
        return points
    return [x + 0.5 if i % 3 < 2 and type(x) in (int, float) else x for i, x in enumerate(points)]


def _id(value: object) -> str:
    """Return the same string for the ids 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
