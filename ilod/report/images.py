"""A data set's pictures with a model's detections on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.utils import comm
from PIL import Image

from ..data import read_image
from ..data.readers.dataset import Record
from ..evaluation.detections import Detections
from ..evaluation.retention import CONFIDENT, Comparison
from ..utils.ownership import OwnFiles
from .drawing import draw

__all__ = ["draw_detections", "save_image", "save_regressions"]

_REGRESSIONS = 6


def draw_detections(
    records: Sequence[Record],
    image: int,
    found: Detections,
    class_names: Sequence[str],
    lost: Detections | None = None,
    side: int = 640,
) -> Image.Image:
    """One picture, at a size for a page, with its confident detections and `lost` ones dashed."""
    shown = found[(found.image == image) & (found.scores >= CONFIDENT)]
    count = len(shown)
    shown = shown if lost is None else Detections.join([shown, lost[lost.image == image]])
    picture = Image.fromarray(read_image(records[image]["file_name"]))
    scale = side / max(picture.size)
    picture = picture.resize([max(round(n * scale), 1) for n in picture.size])
    dashed = np.arange(len(shown)) >= count
    boxes = shown.boxes * scale
    return draw(
        np.asarray(picture),
        boxes,
        shown.classes,
        shown.scores,
        class_names=class_names,
        dashed=dashed,
    )


def save_image(picture: Image.Image, path: Path) -> Path:
    """Save an image, under a numbered name if a file that ilod did not write is at `path`.

    Returns:
        The path that it has.
    """
    outputs = OwnFiles()
    path = outputs.free_name(path)
    if comm.is_main_process():
        with outputs.writing(path) as temporary:
            picture.save(temporary, quality=90)
    return path


def save_regressions(
    folder: Path, records: Sequence[Record], comparison: Comparison, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Save the pictures that lost the most, before and after, and describe them for a report."""
    lost, entries = comparison.counted[~comparison.kept], []
    for rank, image in enumerate(comparison.worst(_REGRESSIONS), 1):
        drawings = {
            "before": draw_detections(records, image, comparison.before, class_names),
            "after": draw_detections(records, image, comparison.after, class_names, lost),
        }
        paths = {x: folder / f"regressions/{rank}_{x}.jpg" for x in drawings}
        names = {x: f"regressions/{save_image(drawings[x], paths[x]).name}" for x in drawings}
        classes = [class_names[index] for index in lost.classes[lost.image == image]]
        entries.append({"file": Path(records[image]["file_name"]).name, "lost": classes} | names)
    return entries
