"""COCO: one JSON file a split.

pycocotools is not used here: it loses annotations whose ids repeat or differ in type.
"""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ...errors import InputError
from ...utils.text import flag, number, read_bytes, read_text
from . import segmentations as shapes
from .collector import Box, Collector
from .folders import LABEL_FOLDERS, PICTURE_FOLDERS, Folders, stem
from .splits import WHOLE, Layout, is_split_folder, role

__all__ = ["find", "from_file"]

Entry = dict[str, Any]

_LOOKS_LIKE_COCO = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_LABELLED = re.compile(r'"annotations"\s*:\s*\[\s*\{')
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*\[\s*\[\s*[-\d][^"}]*\]')
_BOXES = re.compile(rb'"bbox"\s*:\s*\[(?![\s0.,]*\])')
_FLAGS = ("iscrowd", "ignore", "difficult")
_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info", "labels")


def find(root: str, folders: Folders) -> Layout | None:
    """The layout of the JSON files in `root`, its annotations/ and its split folders."""
    splits = [path for path in folders.subfolders(root) if is_split_folder(os.path.basename(path))]
    files = [
        file
        for top in (root, *splits)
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
        parts[name] = _File(file, folders)
    return Layout("coco", root, parts)


def from_file(file: str, folders: Folders, root: str | None = None) -> Layout:
    name = _split_name(file)
    parts = {name if role(name) else WHOLE: _File(file, folders)}
    return Layout("coco", root or _home(file), parts)


def _is_coco(file: str) -> bool:
    """Whether a JSON file is meant as annotations, without parsing what may be gigabytes."""
    head = read_bytes(file, head=2**20).replace(b"\0", b"")  # The zeros are those of UTF-16.
    if not head.strip():  # A failed export, which must be refused and not overlooked.
        return bool(role(stem(file)) or re.search("annotations|instances|coco", stem(file)))
    return _LOOKS_LIKE_COCO.search(head) is not None


def _home(file: str) -> str:
    """The folder of a JSON file, or the one above if that is annotations/."""
    parent, name = os.path.split(folder := os.path.dirname(file))
    return parent if name.lower() in LABEL_FOLDERS else folder


def _split_name(file: str) -> str:
    name, home = stem(file).removeprefix("instances_"), os.path.basename(_home(file))
    return home if is_split_folder(home) and role(name) is None else name


class _Floats(dict[str, float]):
    """Short coordinates repeat, and sharing their objects takes a quarter of the memory."""

    def __missing__(self, text: str) -> float:
        return self.setdefault(text, float(text)) if len(text) < 8 else float(text)


@dataclass
class _File:
    file: str
    folders: Folders

    def members(self) -> set[str]:
        names = list(map(self._file_name, self._by_id(self._parse(False), "images").values()))
        places = self._places(names)
        return {self.folders.locate(places, name)[0] or name for name in names}

    def is_labelled(self) -> bool:
        return _LABELLED.search(read_text(self.file, "annotations")) is not None

    def read(self, collector: Collector) -> None:
        document, file = self._parse(collector.masks), self.file
        images, categories = self._by_id(document, "images"), self._by_id(document, "categories")
        index = {}
        for key in sorted(categories, key=lambda key: (number(key) is None, number(key), key)):
            name = categories[key].get("name")
            if not isinstance(name, str | int):
                raise InputError(f"{file}: category {key} has no name.")
            index[key] = collector.category(str(name), file)

        boxes: dict[str, list[Box]] = {key: [] for key in images}
        entries = self._entries(document, "annotations")
        for n, entry in enumerate(entries, 1):
            entries[n - 1] = document  # Frees the entry, whose memory the next box takes.
            label = f"annotation {entry.get('id', n)}"
            if entry.get("id", n) != n:
                label += f" (entry {n})"
            image, category = _id(entry.get("image_id")), _id(entry.get("category_id"))
            if category not in index:
                raise InputError(f"{file}: category id {category} of {label} is not in categories.")
            if image not in images:
                detail = f"image id {image} of {label} is not in images"
                collector.note(file, "annotation without picture skipped", detail)
                continue
            crowd, ignore, difficult = [
                flag(value, f"{file}: {key} of {label}") if (value := entry.get(key)) else 0
                for key in _FLAGS
            ]
            corners, mask = self._corners(entry, label, collector), entry.get("segmentation")
            area = number(entry.get("area"))
            area = area if area is not None and area > 0 else None
            extra = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry
            is_turned = "rotation" in extra and mask in shapes.NO_MASK  # A mask's box is upright.
            rotation = number(extra["rotation"]) if is_turned else None
            rest = area, mask, _pixel_centres(entry.get("keypoints")), rotation
            boxes[image].append(
                Box(label, index[category], corners, difficult, crowd | ignore, *rest)
            )

        places = self._places(list(map(self._file_name, images.values())))
        written: dict[str, str] = {}
        for key, image_entry in images.items():
            name = self._file_name(image_entry)
            found, moved = self.folders.locate(places, name)
            picture = found or os.path.join(places[0], name.replace("\\", "/"))
            if written.setdefault(picture, name) != name:
                raise InputError(f"{file}: both {written[picture]} and {name} lead to {picture}.")
            if moved:
                collector.note(file, "picture found elsewhere", f"{name} is {picture}")
            stated = number(image_entry.get("width")), number(image_entry.get("height"))
            size = collector.size(file, picture, found is not None, stated, boxes[key])
            image_id = image_entry["id"]
            image_id = int(image_id) if isinstance(image_id, float) else image_id
            collector.add(file, image_id, picture, size, boxes.pop(key))

    def _parse(self, masks: bool) -> Entry:
        data = read_bytes(self.file, "annotations")
        if not masks:  # Polygons are most of a file, and only a missing box needs one.
            lean = _POLYGONS.sub(b'"segmentation":1', data)
            data = lean if len(_BOXES.findall(lean)) >= lean.count(b'"category_id"') else data
        text, data = read_text(self.file, data=data), b""
        try:
            document = json.loads(text, parse_float=_Floats().__getitem__ if masks else None)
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

    def _corners(
        self, entry: Entry, label: str, collector: Collector
    ) -> tuple[float, float, float, float]:
        bbox = entry.get("bbox")
        if not bbox or (bbox == [0, 0, 0, 0] and entry.get("segmentation")):
            try:
                corners = shapes.extent(entry.get("segmentation"))
            except ValueError:
                cause = f"bbox of {label} is empty, and it has no polygon or mask"
                raise InputError(f"{self.file}: {cause}.") from None
            collector.note(self.file, "box taken from polygon", label)
            return corners
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise InputError(f"{self.file}: bbox of {label} is not [x, y, width, height]: {bbox}.")
        x, y, width, height = map(number, bbox)
        if x is None or y is None or width is None or height is None:
            raise InputError(
                f"{self.file}: bbox of {label} has a value that is not finite: {bbox}."
            )
        if entry.get("bbox_mode") == 0:  # Written from Detectron2's dicts, and marked as XYXY.
            return x, y, width, height
        return x, y, x + width, y + height

    def _places(self, names: list[str]) -> list[str]:
        """The folders that the file `names` may start from, the split's own first."""
        home, split, folders = _home(self.file), _split_name(self.file), self.folders
        split = re.sub("^(valminus)?minival", "val", split)  # The two parts of COCO's val2014.
        tops = [home, *folders.named(home, (*PICTURE_FOLDERS, "data"))]
        own = [path for top in tops for path in folders.named(top, [split.lower()])] or [
            path
            for top in tops
            for path in folders.subfolders(top)
            if is_split_folder(name := os.path.basename(path)) and role(name) == role(split)
        ]
        own += [path for folder in own for path in folders.named(folder, PICTURE_FOLDERS)]
        beside = os.path.dirname(self.file)
        # For annotations/train/x.json, whose pictures are in images/train/.
        mirrored = folders.counterparts(beside, LABEL_FOLDERS, PICTURE_FOLDERS)
        places = list(dict.fromkeys([*own, *tops, beside, *mirrored]))
        if not any(folders.locate(places, name)[0] for name in names[:10]):
            missing = (name for name in names if not folders.locate(places, name)[0])
            for more in takewhile(bool, (folders.holding(home, name, split) for name in missing)):
                places += more
        return places


def _pixel_centres(keypoints: Any) -> Any:
    """COCO's keypoints are pixel indices, and Detectron2's are coordinates."""
    if not isinstance(keypoints, list):
        return keypoints
    return [
        value + 0.5 if i % 3 < 2 and isinstance(value, int | float) else value
        for i, value in enumerate(keypoints)
    ]


def _id(value: object) -> str:
    """One spelling for 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
