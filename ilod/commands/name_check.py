"""A look at the new data through the old model, for names that may not mean what they seem to."""

import shlex
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from ..data.readers.dataset import Record
from ..evaluation.detections import Detections, GroundTruth, best_overlap
from ..evaluation.retention import CONFIDENT, STILL_FOUND
from ..predictor import Detector
from ..report.drawing import contact_sheet
from ..report.images import draw_detections, save_image
from ..utils.console import say
from .training_data import TrainingData

__all__ = ["doubts", "review"]

_PICTURES = 24  # And at least four of each class.
_ENOUGH_BOXES = 3


def review(old: Detector, lesson: TrainingData, sheet: Path) -> list[str]:
    """Save some training pictures with the old model's detections, and return what looks amiss."""
    records = _sample(lesson.train, max(_PICTURES, 4 * len(lesson.new + lesson.known)))
    found = old.find(records, "Trying the old model")
    drawn = [
        draw_detections(records, i, found, old.class_names) for i in range(min(len(records), 9))
    ]
    sheet = save_image(contact_sheet([drawn[i : i + 3] for i in range(0, len(drawn), 3)]), sheet)
    say(f"The old model's detections are in {sheet}")
    return doubts(found, GroundTruth.of(records), lesson.class_names, len(old.class_names))


def _sample(records: list[Record], count: int) -> list[Record]:
    """Taking the classes in turn, so that rare ones are among them."""
    by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(records)):
        for category in {box["category_id"] for box in records[index]["annotations"]}:
            by_class[category].append(index)
    in_turn = dict.fromkeys(chain.from_iterable(zip_longest(*by_class.values())))
    return [records[index] for index in in_turn if index is not None][:count]


def doubts(
    found: Detections, truth: GroundTruth, class_names: list[str], num_old: int
) -> list[str]:
    notes = []
    for index, name in enumerate(class_names):
        boxes = truth[truth.ordinary & (truth.classes == index)]
        if len(boxes) < _ENOUGH_BOXES:
            continue
        if index < num_old:
            own = found[(found.scores >= STILL_FOUND) & (found.classes == index)]
            if (hits := (best_overlap(boxes, own)[0] > 0.5).sum()) < 0.25 * len(boxes):
                notes.append(
                    f"The model knows {name!r}, but finds only {hits} of the {len(boxes)} boxes "
                    f"of it that were tried. If yours is another thing, pass --rename "
                    f"{shlex.quote(f'{name}=my {name}')} to make it a new class."
                )
            continue
        sure = found[found.scores >= CONFIDENT]
        overlap, nearest = best_overlap(boxes, sure)
        votes = np.bincount(sure.classes[nearest[overlap > 0.5]], minlength=1)
        if votes.max() >= 0.5 * len(boxes):
            other = class_names[votes.argmax()]
            notes.append(
                f"{name!r} is new, but the model already finds {votes.max()} of the {len(boxes)} "
                f"boxes of it that were tried, as {other!r}. If they are the same thing, pass "
                f"--rename {shlex.quote(f'{name}={other}')}."
            )
    return notes
