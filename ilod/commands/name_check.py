"""Running the old model on the new data, to catch class names that mean something else."""

import shlex
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from ..data.readers.dataset import Record
from ..evaluation.detections import Detections, GroundTruth, best_overlap
from ..evaluation.retention import CONFIDENT, STILL_DETECTED
from ..predictor import Detector
from ..report.drawing import contact_sheet
from ..report.images import draw_detections, save_image
from ..utils.console import say
from .training_data import TrainingData

__all__ = ["check_names", "name_warnings"]

_NUM_IMAGES = 24  # The old model is tried on this many images, or on four for each class.
_MIN_BOXES = 3


def check_names(old: Detector, prepared: TrainingData, sheet: Path) -> list[str]:
    """Try the old model on some training images, draw them in `sheet`, and return warnings."""
    records = _sample(prepared.train, max(_NUM_IMAGES, 4 * len(prepared.new + prepared.known)))
    detections = old.detect_records(records, "Trying the previous model")
    shown = range(min(len(records), 9))
    drawn = [draw_detections(records, i, detections, old.class_names) for i in shown]
    sheet = save_image(contact_sheet([drawn[i : i + 3] for i in range(0, len(drawn), 3)]), sheet)
    say(f"The previous model's detections are in {sheet}")
    return name_warnings(
        detections, GroundTruth.of(records), prepared.class_names, len(old.class_names)
    )


def _sample(records: list[Record], count: int) -> list[Record]:
    """Choose images from each class in turn, so that rare classes are among them."""
    by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(records)):
        for category in {box["category_id"] for box in records[index]["annotations"]}:
            by_class[category].append(index)
    in_turn = dict.fromkeys(chain.from_iterable(zip_longest(*by_class.values())))
    return [records[index] for index in in_turn if index is not None][:count]


def name_warnings(
    detections: Detections, ground_truth: GroundTruth, class_names: list[str], num_old: int
) -> list[str]:
    """Warn of a known class that the old model misses, or a new one that it already detects.

    Args:
        detections: the old model's, in some training images.
        ground_truth: the annotations of the same images.
        class_names: the old classes, followed by the new.
        num_old: the number of old classes.
    """
    notes = []
    for index, name in enumerate(class_names):
        boxes = ground_truth[ground_truth.ordinary & (ground_truth.classes == index)]
        if len(boxes) < _MIN_BOXES:
            continue
        if index < num_old:
            same_class = detections[
                (detections.scores >= STILL_DETECTED) & (detections.classes == index)
            ]
            if (hits := (best_overlap(boxes, same_class)[0] > 0.5).sum()) < 0.25 * len(boxes):
                notes.append(
                    f"The model knows {name!r}, but finds only {hits} of the {len(boxes)} boxes "
                    f"of it that were tried. If yours is another thing, pass --rename "
                    f"{shlex.quote(f'{name}=my {name}')} to make it a new class."
                )
            continue
        confident = detections[detections.scores >= CONFIDENT]
        overlap, nearest = best_overlap(boxes, confident)
        votes = np.bincount(confident.classes[nearest[overlap > 0.5]], minlength=1)
        if votes.max() >= 0.5 * len(boxes):
            other = class_names[votes.argmax()]
            notes.append(
                f"{name!r} is new, but the model already finds {votes.max()} of the {len(boxes)} "
                f"boxes of it that were tried, as {other!r}. If they are the same thing, pass "
                f"--rename {shlex.quote(f'{name}={other}')}."
            )
    return notes
