"""The checks and repairs that all formats share."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import InputError
from ...utils.class_names import class_key
from ...utils.text import number
from . import segmentations
from .dataset import Problem, Record
from .images import image_size

__all__ = ["Box", "Collector", "Size"]

Size = tuple[int, int]  # Width and height.
XYXY_ABS = 0  # detectron2.structures.BoxMode.XYXY_ABS
ROUNDING = 0.5  # A box that leaves its image by fewer pixels is clipped without a report.


class Box(NamedTuple):
    """One object as a reader found it, before any check.

    Attributes:
        where: its place in its file, for messages, such as "line 3".
        category: the index that `Collector.category` gave its class.
        corners: XYXY, in 0-based pixels.
        area: the area of its mask, by which COCO's metrics group objects.
        segmentation: polygons or an RLE, in pixels.
        keypoints: x, y and visibility in turn, in pixels.
        rotation: in degrees about its centre, as CVAT states it.
    """

    where: str
    category: int
    corners: Sequence[float]
    difficult: int = 0
    iscrowd: int = 0
    area: float | None = None
    segmentation: Any = None
    keypoints: Any = None
    rotation: float | None = None


class Collector:
    """Gathers one split's classes, records and problems from a reader.

    Args:
        require_images: if False, an image may be missing when its annotation gives its size.
        masks: whether to keep segmentations.
    """

    def __init__(self, require_images: bool = True, masks: bool = True) -> None:
        self.require_images, self.masks = require_images, masks
        self.class_names: list[str] = []
        self.records: list[Record] = []
        self.problems: list[Problem] = []
        self._by_spelling: dict[str, int] = {}
        self._by_key: dict[str, int] = {}
        self._images: set[str] = set()

    def report(self, file: str, kind: str, detail: str) -> None:
        """Record a `Problem` with a file."""
        self.problems.append(Problem(file, kind, detail))

    def category(self, name: str, file: str) -> int:
        """Return the index of a class that `file` names, and add the class if it is new.

        Names with the same `class_key` are one class, which keeps its first spelling.
        """
        name = unicodedata.normalize("NFC", name).strip()
        if name not in self._by_spelling:
            if not name:
                raise InputError(f"{file}: a class has no name.")
            index = self._by_key.setdefault(class_key(name), len(self.class_names))
            if index == len(self.class_names):
                self.class_names.append(name)
            else:
                self.report(file, "classes merged", f"{name!r} is {self.class_names[index]!r}")
            self._by_spelling[name] = index
        return self._by_spelling[name]

    def sort_classes(self) -> None:
        """Put the classes in alphabetical order, once everything has been added."""
        position = {self._by_key[key]: new for new, key in enumerate(sorted(self._by_key))}
        self.class_names = [self.class_names[old] for old in position]
        for record in self.records:
            for annotation in record["annotations"]:
                annotation["category_id"] = position[annotation["category_id"]]

    def size(self, file: str, image: str, found: bool, stated: Sequence, boxes: list[Box]) -> Size:
        """Return an image's width and height, checked against those that its annotation states.

        Args:
            file: the annotation file.
            image: the image's path.
            found: whether the image exists.
            stated: the width and height as the annotation gives them. They may be None or text.
            boxes: the image's objects.

        Raises:
            InputError: if the image is missing, or if its boxes could follow either of two sizes.
        """
        stated_width, stated_height = (round(number(value) or 0) for value in stated)
        known = stated_width > 0 and stated_height > 0
        if not found:
            if known and not self.require_images:
                return stated_width, stated_height
            raise InputError(f"{image}: image file not found; {file} annotates it.")
        width, height = image_size(image)
        if (stated_width, stated_height) == (width, height):
            return width, height

        given = f"size {stated_width}x{stated_height}" if known else "no size"
        detail = f"{given} is given for {image}, which is {width}x{height}"
        rounded = abs(stated_width - width) <= 1 and abs(stated_height - height) <= 1
        # For an image that EXIF turns, tools give the stored size but label it as displayed.
        swapped = (stated_height, stated_width) == (width, height) and all(
            box.corners[2] <= width + 1 and box.corners[3] <= height + 1 for box in boxes
        )
        if known and boxes and not (rounded or swapped):
            raise InputError(
                f"{file}: {detail}. If the image was resized or turned after labelling, its "
                "boxes must be too; otherwise correct the size."
            )
        self.report(file, "size taken from picture", detail)
        return width, height

    def add(self, file: str, image_id: int | str, image: str, size: Size, boxes: list[Box]) -> None:
        """Add the record of an image, with its boxes checked and repaired.

        Args:
            file: the annotation file.
            image_id: the record's "image_id".
            image: the image's path.
            size: the image's width and height.
            boxes: the image's objects.
        """
        if image in self._images:
            self.report(file, "picture annotated twice", f"{image} is kept both times")
        self._images.add(image)
        annotations, seen = [], set()
        for box in boxes:
            corners = self._repair(file, box, *size)
            if corners is None:
                continue
            # Kept, because the benchmarks' own evaluators count both.
            if (identity := (box.category, *corners)) in seen:
                self.report(file, "duplicate box kept", f"{box.where} repeats an earlier box")
            seen.add(identity)
            annotation = {"bbox": corners, "bbox_mode": XYXY_ABS, "category_id": box.category}
            annotation["difficult"], annotation["iscrowd"] = box.difficult, box.iscrowd
            if box.area is not None:
                annotation["area"] = box.area
            # An unusable mask or set of keypoints is left out, and its box is kept.
            if self.masks and box.segmentation not in segmentations.NO_MASK:
                try:
                    annotation["segmentation"] = segmentations.segmentation(box.segmentation, *size)
                except ValueError as error:
                    self.report(file, "mask skipped", f"{box.where}: {error}")
            if box.keypoints:
                try:
                    annotation["keypoints"] = segmentations.keypoints(box.keypoints)
                except ValueError as error:
                    self.report(file, "keypoints skipped", f"{box.where}: {error}")
            annotations.append(annotation)
        record = {"file_name": image, "image_id": image_id, "height": size[1], "width": size[0]}
        self.records.append(record | {"annotations": annotations})

    def _repair(self, file: str, box: Box, width: int, height: int) -> list[float] | None:
        """Return the box upright, ordered and clipped to its image, or None if nothing is left."""
        x0, y0, x1, y1 = box.corners
        if box.rotation and box.rotation % 180:
            cos, sin = (abs(round(f(math.radians(box.rotation)), 12)) for f in (math.cos, math.sin))
            x, y, w, h = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2
            w, h = w * cos + h * sin, w * sin + h * cos
            x0, y0, x1, y1 = x - w, y - h, x + w, y + h
            self.report(file, "rotated box enclosed", f"{box.where}, by {box.rotation:g} degrees")
        if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height:
            return [x0, y0, x1, y1]
        detail = f"{box.where}, [{x0:g}, {y0:g}, {x1:g}, {y1:g}] in a {width}x{height} image"
        ordered = [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]
        limits = (width, height, width, height)
        clipped = [min(max(0.0, v), float(top)) for v, top in zip(ordered, limits, strict=True)]
        if clipped[0] == clipped[2] or clipped[1] == clipped[3]:
            self.report(file, "empty box skipped", detail)
            return None
        if x0 > x1 or y0 > y1:
            self.report(file, "box corners swapped", detail)
        if any(abs(a - b) >= ROUNDING for a, b in zip(ordered, clipped, strict=True)):
            self.report(file, "box clipped", detail)
        return clipped
