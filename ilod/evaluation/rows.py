"""The boxes of a whole data set as arrays, one box a row, and the overlaps between them.

Boxes are x0, y0, x1, y1 in 0-based pixels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..data.loaders import xyxy
from ..data.masks import encode_mask, mask_iou, to_run_lengths
from ..data.readers.dataset import Record
from ..files import replacing

__all__ = ["Found", "Rows", "Truth", "best_overlap"]


@dataclass
class Rows:
    image: np.ndarray  # The index of the picture; ascending, unless a caller has sorted the rows.
    classes: np.ndarray
    boxes: np.ndarray
    masks: np.ndarray = field(default=None, kw_only=True)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if self.masks is None:  # Otherwise COCO run lengths, or None for a box that has none.
            self.masks = np.full(len(self), None)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})


@dataclass
class Found(Rows):
    scores: np.ndarray

    @classmethod
    def of(cls, image: int, instances: Any) -> "Found":
        """One picture's `Instances`. Copied, so as not to pin the memory they were cut from."""
        found = instances.to("cpu")
        columns = found.pred_classes, found.pred_boxes.tensor.float(), found.scores.double()
        rows = cls(np.full(len(found), image), *(x.numpy().copy() for x in columns))
        if found.has("pred_masks"):
            rows.masks[:] = [encode_mask(mask) for mask in found.pred_masks.numpy()]
        return rows

    @classmethod
    def join(cls, parts: Iterable["Found"]) -> "Found":
        none = np.zeros(0, np.int64)
        every = [cls(none, none, np.zeros((0, 4), np.float32), np.zeros(0)), *parts]
        found = cls(
            **{name: np.concatenate([vars(x)[name] for x in every]) for name in vars(every[0])}
        )
        return found[np.argsort(found.image, kind="stable")]

    def save(self, path: Path) -> None:
        with replacing(path) as temporary:
            np.savez(temporary, **{name: x for name, x in vars(self).items() if name != "masks"})

    @classmethod
    def load(cls, path: Path) -> "Found":
        with np.load(path) as arrays:
            return cls(**arrays)


@dataclass
class Truth(Rows):
    difficult: np.ndarray  # Finding it counts neither way.
    crowd: np.ndarray  # Nor does a false detection that lies mostly inside it.

    @classmethod
    def of(cls, records: Sequence[Record], masks: bool = False) -> "Truth":
        boxes = [box for record in records for box in record.get("annotations", ())]
        counts = [len(record.get("annotations", ())) for record in records]
        difficult, crowd = (
            np.array([box.get(flag, 0) for box in boxes], dtype=bool)
            for flag in ("difficult", "iscrowd")
        )
        classes = np.array([box["category_id"] for box in boxes], dtype=np.int64)
        image = np.repeat(np.arange(len(records)), counts)
        rows = cls(image, classes, xyxy(boxes), difficult, crowd & ~difficult)
        for row, box in enumerate(boxes if masks else ()):
            if box.get("segmentation"):
                size = records[image[row]]["height"], records[image[row]]["width"]
                rows.masks[row] = to_run_lengths(box["segmentation"], *size)
        return rows

    @property
    def ordinary(self) -> np.ndarray:
        return ~(self.difficult | self.crowd)


def best_overlap(
    found: Rows,
    others: Rows,
    of_own_area: bool = False,
    same_class: bool = False,
    by_mask: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `found`, its highest IoU with one of `others` in its picture, and which one."""
    first = np.searchsorted(others.image, found.image)
    count = np.searchsorted(others.image, found.image, side="right") - first
    starts = np.cumsum(count) - count
    row = np.repeat(np.arange(len(found)), count)
    column = np.arange(len(row)) - starts[row] + first[row]

    # VOC counts pixels from 1 and includes both ends; results files keep one decimal.
    offset = np.array([1, 1, 0, 0], dtype=found.boxes.dtype)
    a = (found.boxes + offset).astype(np.float64).round(1)[row]
    b = (others.boxes + offset).astype(np.float64)[column]
    sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1
    shared = sides.clip(min=0).prod(1)
    own, other = ((box[:, 2:] - box[:, :2] + 1).prod(1) for box in (a, b))
    overlap = shared / np.maximum(own if of_own_area else own + other - shared, 1e-12)
    if same_class:
        overlap *= found.classes[row] == others.classes[column]
    for pair in np.flatnonzero(overlap) if by_mask else ():
        overlap[pair] = mask_iou(found.masks[row[pair]], others.masks[column[pair]])

    best, nearest = np.zeros(len(found)), np.zeros(len(found), dtype=np.int64)
    winners = np.lexsort((-overlap, row))[starts[count > 0]]
    best[count > 0], nearest[count > 0] = overlap[winners], column[winners]
    return best, nearest
