"""A dataset's images with a model's detections drawn on them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.utils import comm
from PIL import Image

from ..data import read_image
from ..data.readers.dataset import Record
from ..evaluation.detections import Detections
from ..evaluation.retention import CONFIDENT, Comparison
from ..experiment.results import Regression
from ..utils.ownership import OwnFiles
from .drawing import draw

__all__ = ["draw_detections", "save_image", "save_regressions"]

_MAX_REGRESSIONS = 6


def draw_detections(
    records: Sequence[Record],
    index: int,
    detections: Detections,
    class_names: Sequence[str],
    lost: Detections | None = None,
    side: int = 640,
) -> Image.Image:
    """Draw one image of a dataset with its confident detections.

    Args:
        records: the dataset.
        index: which of its images to draw.
        detections: those in the whole dataset.
        class_names: the name of each class.
        lost: an earlier model's detections in the dataset, which are drawn dashed.
        side: the length of the drawing's longer side.
    """
    shown = detections[(detections.image == index) & (detections.scores >= CONFIDENT)]
    count = len(shown)
    shown = shown if lost is None else Detections.join([shown, lost[lost.image == index]])
    image = Image.fromarray(read_image(records[index]["file_name"]))
    scale = side / max(image.size)
    pixels = np.asarray(image.resize([max(round(n * scale), 1) for n in image.size]))
    boxes, dashed = shown.boxes * scale, np.arange(len(shown)) >= count
    return draw(pixels, boxes, shown.classes, shown.scores, class_names=class_names, dashed=dashed)


def save_image(image: Image.Image, path: Path, outputs: OwnFiles | None = None) -> Path:
    """Save an image and return its path, which is numbered if a user's file is at `path`."""
    outputs = outputs or OwnFiles()
    path = outputs.free_name(path)
    if comm.is_main_process():
        with outputs.writing(path) as temporary:
            image.save(temporary, quality=90)
    return path


def save_regressions(
    folder: Path, records: Sequence[Record], comparison: Comparison, class_names: Sequence[str]
) -> list[Regression]:
    """Draw the images that changed most, before and after, into `folder`/regressions."""
    lost, regressions = comparison.counted[~comparison.kept], []
    for rank, index in enumerate(comparison.worst(_MAX_REGRESSIONS), 1):
        before = draw_detections(records, index, comparison.before, class_names)
        after = draw_detections(records, index, comparison.after, class_names, lost)
        paths = {
            when: f"regressions/{save_image(image, folder / f'regressions/{rank}_{when}.jpg').name}"
            for when, image in {"before": before, "after": after}.items()
        }
        file = Path(records[index]["file_name"]).name
        classes = [class_names[label] for label in lost.classes[lost.image == index]]
        regressions.append(Regression(file=file, lost=classes, **paths))
    return regressions
