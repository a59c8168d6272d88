"""The checks and repairs that all formats share."""

import math
import unicodedata
from typing import Any, NamedTuple

from ...errors import InputError
from ...utils.class_names import class_key
from . import segmentations as shapes
from .dataset import Problem, Record
from .images import image_size

__all__ = ["Box", "Collector"]

XYXY_ABS = 0  # detectron2.structures.BoxMode.XYXY_ABS
ROUNDING = 0.5  # Pixels. A box that juts out by less is clipped without a word.


class Box(NamedTuple):
    label: str  # Where it is in its file, such as "line 3".
    category: int
    corners: tuple[float, float, float, float]  # 0-based XYXY pixels.
    difficult: int = 0
    iscrowd: int = 0
    area: float | None = None  # Of the object's mask, by which COCO's metrics group objects.
    segmentation: Any = None  # Both in pixels, and as yet unchecked.
    keypoints: Any = None
    rotation: float | None = None  # In degrees about its centre, as CVAT states it.


class Collector:
    """Gathers one split's classes, records and problems from a reader."""

    def __init__(self, require_images: bool, masks: bool = True) -> None:
        self.require_images, self.masks = require_images, masks
        self.class_names: list[str] = []
        self.records: list[Record] = []
        self.problems: list[Problem] = []
        self._by_spelling: dict[str, int] = {}
        self._by_key: dict[str, int] = {}
        self._pictures: set[str] = set()

    def note(self, file: str, kind: str, detail: str) -> None:
        self.problems.append(Problem(file, kind, detail))

    def category(self, name: str, file: str) -> int:
        """The index of a class, which keeps the spelling that it first came with."""
        name = unicodedata.normalize("NFC", name).strip()
        if name not in self._by_spelling:
            if not name:
                raise InputError(f"{file}: a class has no name.")
            index = self._by_key.setdefault(class_key(name), len(self.class_names))
            if index == len(self.class_names):
                self.class_names.append(name)
            else:
                self.note(file, "classes merged", f"{name!r} is {self.class_names[index]!r}")
            self._by_spelling[name] = index
        return self._by_spelling[name]

    def sort_classes(self) -> None:
        """Put the classes in alphabetical order, once everything has been added."""
        position = {self._by_key[key]: new for new, key in enumerate(sorted(self._by_key))}
        self.class_names = [self.class_names[old] for old in position]
        for record in self.records:
            for annotation in record["annotations"]:
                annotation["category_id"] = position[annotation["category_id"]]

    def size(
        self,
        file: str,
        picture: str,
        found: bool,
        stated: tuple[float | None, float | None],
        boxes: list[Box],
    ) -> tuple[int, int]:
        """The picture's (width, height), checked against what annotation `file` states."""
        stated_width, stated_height = (round(value or 0) for value in stated)
        known = stated_width > 0 and stated_height > 0
        if not found:
            if known and not self.require_images:
                return stated_width, stated_height
            raise InputError(f"{picture}: image file not found; {file} annotates it.")
        width, height = image_size(picture)
        if (stated_width, stated_height) == (width, height):
            return width, height

        given = f"size {stated_width}x{stated_height}" if known else "no size"
        detail = f"{given} is given for {picture}, which is {width}x{height}"
        rounded = abs(stated_width - width) <= 1 and abs(stated_height - height) <= 1
        # Tools state the stored size of a picture that EXIF turns, yet label it as displayed.
        swapped = (stated_height, stated_width) == (width, height) and all(
            box.corners[2] <= width + 1 and box.corners[3] <= height + 1 for box in boxes
        )
        if known and boxes and not (rounded or swapped):
            raise InputError(
                f"{file}: {detail}. If the picture was resized or turned after labelling, its "
                "boxes must be too; otherwise correct the size."
            )
        self.note(file, "size taken from picture", detail)
        return width, height

    def add(
        self, file: str, image_id: int | str, picture: str, size: tuple[int, int], boxes: list[Box]
    ) -> None:
        """Add a picture, with the boxes that annotation `file` gives it."""
        if picture in self._pictures:
            self.note(file, "picture annotated twice", f"{picture} is kept both times")
        self._pictures.add(picture)
        annotations, seen = [], set()
        for box in boxes:
            corners = self._repair(file, box, *size)
            if corners is None:
                continue
            # Kept, because the benchmarks' own evaluators count both.
            if (identity := (box.category, *corners)) in seen:
                self.note(file, "duplicate box kept", f"{box.label} repeats an earlier box")
            seen.add(identity)
            annotation = {
                "bbox": corners,
                "bbox_mode": XYXY_ABS,
                "category_id": box.category,
                "difficult": box.difficult,
                "iscrowd": box.iscrowd,
            }
            if box.area is not None:
                annotation["area"] = box.area
            annotations.append(annotation | self._shapes(file, box, *size))
        self.records.append(
            {
                "file_name": picture,
                "image_id": image_id,
                "height": size[1],
                "width": size[0],
                "annotations": annotations,
            }
        )

    def _shapes(self, file: str, box: Box, width: int, height: int) -> dict[str, Any]:
        """The mask and the keypoints, where they are usable. The box is kept either way."""
        found: dict[str, Any] = {}
        if self.masks and box.segmentation not in shapes.NO_MASK:
            try:
                found["segmentation"] = shapes.segmentation(box.segmentation, width, height)
            except ValueError as error:
                self.note(file, "mask skipped", f"{box.label}: {error}")
        if box.keypoints:
            try:
                found["keypoints"] = shapes.keypoints(box.keypoints)
            except ValueError as error:
                self.note(file, "keypoints skipped", f"{box.label}: {error}")
        return found

    def _repair(self, file: str, box: Box, width: int, height: int) -> list[float] | None:
        x0, y0, x1, y1 = box.corners
        if box.rotation and box.rotation % 180:
            cos, sin = (abs(round(f(math.radians(box.rotation)), 12)) for f in (math.cos, math.sin))
            x, y, w, h = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2
            w, h = w * cos + h * sin, w * sin + h * cos
            x0, y0, x1, y1 = x - w, y - h, x + w, y + h
            self.note(file, "rotated box enclosed", f"{box.label}, by {box.rotation:g} degrees")
        if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height:
            return [x0, y0, x1, y1]
        detail = f"{box.label}, [{x0:g}, {y0:g}, {x1:g}, {y1:g}] in a {width}x{height} picture"
        ordered = [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]
        limits = (width, height, width, height)
        clipped = [min(max(0.0, v), float(top)) for v, top in zip(ordered, limits, strict=True)]
        if clipped[0] == clipped[2] or clipped[1] == clipped[3]:
            self.note(file, "empty box skipped", detail)
            return None
        if x0 > x1 or y0 > y1:
            self.note(file, "box corners swapped", detail)
        if any(abs(a - b) >= ROUNDING for a, b in zip(ordered, clipped, strict=True)):
            self.note(file, "box clipped", detail)
        return clipped
