"""Crops of a class's right, missed and false detections.

A crop has one outline and no text, so that nothing covers the object. The page captions it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..data import read_image
from ..data.readers.dataset import Record
from ..evaluation.detections import best_overlap
from ..evaluation.matching import NO_MATCH, Matching
from ..experiment.results import Example
from ..utils.ownership import OwnFiles
from .images import save_image

__all__ = ["crop", "save_examples"]

_MAX_CLASSES = 10  # Of more classes, those with the lowest recall are shown.
_PER_KIND = 6
_SIDE = 192
_CONTEXT = 1.4  # A crop's side, as a multiple of its box's longer side.
_COLOURS = {"right": "#1fc951", "missed": "#ffb300", "false": "#ff2e4c"}


def save_examples(
    folder: Path,
    records: Sequence[Record],
    matching: Matching,
    class_names: Sequence[str],
    shown: Sequence[str],
) -> list[Example]:
    """Save crops of some classes into `folder`/examples.

    Args:
        folder: the run's folder.
        records: the dataset.
        matching: the detections in it that reach their thresholds.
        class_names: the name of each class.
        shown: the classes to show. One with no labelled object is left out.
    """
    classes, missed = matching.objects.classes, matching.missed
    indices = [i for i, name in enumerate(class_names) if name in shown and i in classes]
    weakest = sorted(indices, key=lambda index: -missed[classes == index].mean())[:_MAX_CLASSES]
    mistaken, by_image = matching.mistaken(), defaultdict(list)
    for index in weakest:
        for rank, case in enumerate(_cases(matching, mistaken, index)):
            by_image[case["image"]].append(case | {"order": (index, rank)})

    examples, outputs = {}, OwnFiles()
    for image_index, cases in by_image.items():
        file = Path(records[image_index]["file_name"])
        image = Image.fromarray(read_image(file))
        for case in cases:
            (index, rank), kind, other = case["order"], case["kind"], case["other"]
            tile = crop(image, case["box"], _COLOURS[kind])
            path = save_image(tile, folder / f"examples/{index}_{rank}.jpg", outputs)
            examples[index, rank] = Example(
                name=class_names[index],
                kind=kind,
                file=file.name,
                image=f"examples/{path.name}",
                score=case["score"],
                other=None if other == NO_MATCH else class_names[other],
            )
    return [examples[order] for order in sorted(examples)]


def _cases(matching: Matching, mistaken: np.ndarray, index: int) -> Iterator[dict[str, Any]]:
    """Choose hits over the range of scores, misses over that of sizes, and the surest errors."""
    detections, objects = matching.detections, matching.objects
    own = detections.classes == index

    def case(kind: str, rows: Any, row: int, other: int) -> dict[str, Any]:
        score = float(rows.scores[row]) if rows is detections else None
        place = {"image": int(rows.image[row]), "box": rows.boxes[row]}
        return place | {"kind": kind, "score": score, "other": other}

    for row in _spread(np.flatnonzero(own & matching.hit)):
        yield case("right", detections, row, NO_MATCH)
    missed = np.flatnonzero((objects.classes == index) & matching.missed)
    areas = (objects.boxes[missed, 2:] - objects.boxes[missed, :2]).prod(1)
    for row in _spread(missed[np.argsort(-areas, kind="stable")]):
        yield case(
            "missed", objects, row, next(iter(detections.classes[mistaken == row]), NO_MATCH)
        )
    false = np.flatnonzero(own & ~matching.hit)[:_PER_KIND]
    for row, overlap, nearest in zip(false, *best_overlap(detections[false], objects), strict=True):
        yield case(
            "false", detections, row, objects.classes[nearest] if overlap > 0.1 else NO_MATCH
        )


def _spread(rows: np.ndarray) -> np.ndarray:
    """Return a few of some rows, evenly spaced from the first to the last."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _PER_KIND)).round().astype(int)]


def crop(image: Image.Image, box: np.ndarray, colour: str) -> Image.Image:
    """Cut a square around a box of x0, y0, x1, y1, and outline the box from the outside."""
    corners = np.reshape(box, (2, 2)).astype(float)
    side = int(min(max(_CONTEXT * np.ptp(corners, axis=0).max(), 32), max(image.size)))
    # The square is moved into the image, or centred on it along a side that is too short.
    slack = np.subtract(image.size, side)
    origin = (corners.mean(0) - side / 2).clip(
        np.minimum(slack / 2, 0), np.maximum(slack, slack / 2)
    )
    left, top = origin.round().astype(int).tolist()
    square = Image.new("RGB", (side, side), "#eceef2")
    square.paste(image, (-left, -top))
    tile = square.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    outline = (corners - (left, top)) * _SIDE / side + [[-2], [1]]
    ImageDraw.Draw(tile).rectangle(
        outline.clip(0, _SIDE - 1).ravel().tolist(), outline=colour, width=2
    )
    return tile
