"""The boxes of a whole dataset as arrays, one box a row, and the overlaps between them.

Boxes are x0, y0, x1, y1 in 0-based pixels.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..data.loaders import xyxy
from ..data.masks import encode_mask, mask_iou, to_run_lengths
from ..data.readers.dataset import Record
from ..utils.files import replacing

__all__ = ["Detections", "GroundTruth", "Rows", "best_overlap", "image_rows", "overlaps"]

_PAIRS = 2**18  # This many pairs of boxes are compared at a time.


@dataclass
class Rows:
    """M boxes as parallel arrays, which can be indexed together as `Instances` can."""

    image: np.ndarray  # The index of the image; ascending, unless a caller has sorted the rows.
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
class Detections(Rows):
    """A model's detections in a dataset, with (M,) scores."""

    scores: np.ndarray

    @classmethod
    def of(cls, image: int, instances: Any) -> "Detections":
        """Copy one image's `Instances`, so that the memory they were cut from can be freed."""
        cpu = instances.to("cpu")
        columns = cpu.pred_classes, cpu.pred_boxes.tensor.float(), cpu.scores.double()
        rows = cls(np.full(len(cpu), image), *(x.numpy().copy() for x in columns))
        if cpu.has("pred_masks"):
            rows.masks[:] = [encode_mask(mask) for mask in cpu.pred_masks.numpy()]
        return rows

    @classmethod
    def join(cls, parts: Iterable["Detections"]) -> "Detections":
        """Concatenate some detections, and sort them by image."""
        none = np.zeros(0, np.int64)
        every = [cls(none, none, np.zeros((0, 4), np.float32), np.zeros(0)), *parts]
        columns = {name: np.concatenate([vars(x)[name] for x in every]) for name in vars(every[0])}
        joined = cls(**columns)
        return joined[np.argsort(joined.image, kind="stable")]

    def save(self, path: Path) -> None:
        """Write the detections, without their masks, to an .npz file."""
        with replacing(path) as temporary:
            np.savez(temporary, **{name: x for name, x in vars(self).items() if name != "masks"})

    @classmethod
    def load(cls, path: Path) -> "Detections":
        """Read the detections that `save` wrote."""
        with np.load(path) as arrays:
            return cls(**arrays)


@dataclass
class GroundTruth(Rows):
    """The annotations of a dataset, with (M,) flags for those that are ignored."""

    difficult: np.ndarray  # A detection of such an object is neither right nor wrong.
    crowd: np.ndarray  # Nor is a false detection that lies mostly inside it.

    @classmethod
    def of(cls, records: Sequence[Record], masks: bool = False) -> "GroundTruth":
        """Collect the annotations of some records, with their `masks` if asked."""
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
        """Return (M,) flags for the objects that count, as `is_ordinary` has them."""
        return ~(self.difficult | self.crowd)


def image_rows(queries: Rows, others: Rows) -> Iterator[tuple[np.ndarray, slice]]:
    """Yield the rows of `queries`, in their order, and of `others`, for each image with both."""
    order = np.argsort(queries.image, kind="stable")
    images, starts = np.unique(queries.image[order], return_index=True)
    firsts, ends = (np.searchsorted(others.image, images, side) for side in ("left", "right"))
    for rows, first, end in zip(np.split(order, starts[1:]), firsts, ends, strict=False):
        if first < end:
            yield rows, slice(first, end)


def overlaps(
    queries: Rows, others: Rows, of_own_area: bool = False
) -> Iterator[tuple[np.ndarray, slice, np.ndarray]]:
    """Compare boxes by VOC's rule within each image, a bounded number of pairs at a time.

    Args:
        queries: boxes in any order.
        others: boxes in the order of their images.
        of_own_area: divide by the area of the box of `queries`, in place of the union.

    Yields:
        D rows of `queries`, the slice of G `others` in their image, and their (D, G) overlaps.
    """
    # VOC counts pixels from 1 and includes both ends; results files keep one decimal.
    offset = np.array([1, 1, 0, 0], dtype=queries.boxes.dtype)
    for every, columns in image_rows(queries, others):
        b = (others.boxes[columns] + offset).astype(np.float64).T
        for rows in np.array_split(every, len(every) * b.shape[1] // _PAIRS + 1):
            a = (queries.boxes[rows] + offset).astype(np.float64).round(1).T[..., None]
            sides = np.minimum(a[2:], b[2:, None]) - np.maximum(a[:2], b[:2, None]) + 1
            shared = sides.clip(min=0).prod(0)
            own, other = ((box[2:] - box[:2] + 1).prod(0) for box in (a, b))
            whole = own if of_own_area else own + other - shared
            yield rows, columns, shared / np.maximum(whole, 1e-12)


def best_overlap(
    queries: Rows,
    others: Rows,
    of_own_area: bool = False,
    same_class: bool = False,
    by_mask: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the box of `others` that each query overlaps most, as `overlaps` measures it.

    Args:
        queries: M boxes in any order.
        others: boxes in the order of their images.
        of_own_area: divide by the area of the query, in place of the union.
        same_class: consider only the boxes of the query's class.
        by_mask: compare the masks of the boxes that overlap.

    Returns:
        The (M,) overlaps and the (M,) rows of `others`. Both are 0 where an image has no others.
    """
    best, nearest = np.zeros(len(queries)), np.zeros(len(queries), dtype=np.int64)
    for rows, columns, overlap in overlaps(queries, others, of_own_area):
        if same_class:
            overlap *= queries.classes[rows, None] == others.classes[columns]
        for i, j in np.argwhere(overlap) if by_mask else ():
            overlap[i, j] = mask_iou(queries.masks[rows[i]], others.masks[columns][j])
        best[rows], nearest[rows] = overlap.max(1), columns.start + overlap.argmax(1)
    return best, nearest
