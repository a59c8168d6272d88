"""Running the old model on some of the new data, to warn of what is about to go wrong."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain, zip_longest
from pathlib import Path
from typing import Self

import numpy as np

from ..data.readers.dataset import Record
from ..evaluation.detections import Detections, GroundTruth, best_overlap
from ..evaluation.retention import CONFIDENT, STILL_DETECTED
from ..predictor import Detector
from ..report.drawing import contact_sheet
from ..report.images import draw_detections, save_image
from ..report.verdict import look_alike_warning
from ..utils.console import say
from .training_data import TrainingData

__all__ = ["FirstLook"]

_NUM_IMAGES = 24  # The old model is tried on this many images, or on four for each class.
_MIN_BOXES = 3
_ALIKE = 0.15  # A new class looks like an old one if this share of its boxes is taken for that.
_APART = 0.3  # A detection with less of its area in any labelled box is of another object.


@dataclass
class FirstLook:
    """What the old model detects in some training images.

    Attributes:
        prepared: the training's data.
        records: the images that were tried.
        detections, ground_truth: those of the same images.
    """

    prepared: TrainingData
    records: list[Record]
    detections: Detections
    ground_truth: GroundTruth

    @classmethod
    def of(cls, old: Detector, prepared: TrainingData) -> Self:
        """Try a model on some images of each class."""
        count = max(_NUM_IMAGES, 4 * len(prepared.new + prepared.known))
        records = _sample(prepared.train, count)
        detections = old.detect_records(records, "Trying the previous model")
        return cls(prepared, records, detections, GroundTruth.of(records))

    def draw(self, file: Path) -> None:
        """Save a sheet of the first images, with their detections."""
        shown, names = range(min(len(self.records), 9)), self.prepared.class_names
        drawn = [draw_detections(self.records, i, self.detections, names) for i in shown]
        file = save_image(contact_sheet(list(batched(drawn, 3))), file)
        say(f"The previous model's detections are in {file}")

    def look_alikes(self) -> dict[str, list[str]]:
        """Return, by old class, the new classes whose boxes the model takes for it."""
        alike = defaultdict(list)
        for name in self.prepared.new:
            boxes, votes = self._votes(name)
            for index in np.flatnonzero(votes >= max(_ALIKE * len(boxes), min(len(boxes), 2), 1)):
                alike[self.prepared.class_names[index]].append(name)
        return dict(alike)

    def warnings(self, is_checked: bool) -> Iterator[str]:
        """Yield the warnings, the gravest first. `is_checked` says whether --check was given."""
        alike = {k: x for k, x in self.look_alikes().items() if not self._is_shown(k)}
        if alike and not (is_checked or self.prepared.replayed):
            yield look_alike_warning(alike)
        for name in self.prepared.known:
            yield from self._about_known(name)
        for name in self.prepared.new:
            boxes, votes = self._votes(name)
            if votes.max() >= max(0.5 * len(boxes) + 1, _MIN_BOXES):
                other = self.prepared.class_names[votes.argmax()]
                yield (
                    f"{name!r} is new, but the model already finds {votes.max()} of the "
                    f"{len(boxes)} boxes of it that were tried, as {other!r}. If they are the same "
                    f"thing, pass --rename {shlex.quote(f'{name}={other}')}."
                )

    def _about_known(self, name: str) -> Iterator[str]:
        boxes, found = self._boxes(name), self._found(name, STILL_DETECTED)
        hits = (best_overlap(boxes, found)[0] > 0.5).sum()
        if len(boxes) >= _MIN_BOXES and hits < 0.25 * len(boxes):
            yield (
                f"The model knows {name!r}, but finds only {hits} of the {len(boxes)} boxes of it "
                f"that were tried. If yours is another thing, pass --rename "
                f"{shlex.quote(f'{name}=my {name}')} to make it a new class."
            )
        others = self._unlabelled(name)
        if name not in self.prepared.partial and len(boxes) and others > max(len(boxes), 4):
            yield (
                f"In the images that were tried, {name!r} has {len(boxes)} boxes, and the model "
                f"finds {others} more. It will be taught that those are wrong. If they are right "
                f"and only lack a label, pass --partial {shlex.quote(name)}."
            )

    def _is_shown(self, name: str) -> bool:
        """Return whether the data has objects of an old class, labelled or not."""
        return max(len(self._boxes(name)), self._unlabelled(name)) >= _MIN_BOXES

    def _boxes(self, name: str) -> GroundTruth:
        is_own = self.ground_truth.classes == self.prepared.class_names.index(name)
        return self.ground_truth[self.ground_truth.ordinary & is_own]

    def _found(self, name: str, score: float) -> Detections:
        is_own = self.detections.classes == self.prepared.class_names.index(name)
        return self.detections[is_own & (self.detections.scores >= score)]

    def _unlabelled(self, name: str) -> int:
        """Count a class's confident detections that lie apart from every labelled box."""
        overlap, _ = best_overlap(self._found(name, CONFIDENT), self.ground_truth, of_own_area=True)
        return int((overlap < _APART).sum())

    def _votes(self, name: str) -> tuple[GroundTruth, np.ndarray]:
        """Return a class's boxes, and how many of them the model takes for each of its classes."""
        boxes, confident = self._boxes(name), self.detections[self.detections.scores >= CONFIDENT]
        overlap, nearest = best_overlap(boxes, confident)
        return boxes, np.bincount(confident.classes[nearest[overlap > 0.5]], minlength=1)


def _sample(records: list[Record], count: int) -> list[Record]:
    """Choose images from each class in turn, so that rare classes are among them."""
    by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(records)):
        for category in {box["category_id"] for box in records[index]["annotations"]}:
            by_class[category].append(index)
    in_turn = dict.fromkeys(chain.from_iterable(zip_longest(*by_class.values())))
    return [records[index] for index in in_turn if index is not None][:count] or records[:count]
