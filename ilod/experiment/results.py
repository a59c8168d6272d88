"""The schema of results.json, and the one place where that file is written and read.

Scores are in percent, and None where they cannot be known. A field that was never set is left out
of the file. Reading results does not load PyTorch.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..checkpoint.version import FORMAT_VERSION
from ..errors import InputError
from ..utils.files import printable_json, write_json
from ..utils.ownership import numbered

__all__ = [
    "MIN_DETECTIONS",
    "ClassScores",
    "Example",
    "Regression",
    "Results",
    "Retention",
    "Scores",
    "StepScores",
    "add_forgetting",
    "best_supported",
    "is_enough",
]

_MIN_OBJECTS, _MIN_IMAGES = 10, 3
MIN_DETECTIONS = 10  # With fewer, a class's retention is not judged by itself.


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that are set as plain dicts and lists, which is how JSON holds them."""
        return self.model_dump(exclude_unset=True)


class Support(_Schema):
    """The ground truth behind an AP, and each metric's 95% confidence interval."""

    objects: int
    images: int
    intervals: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]]

    @property
    def is_enough(self) -> bool:
        """Whether an AP with this support is worth reporting."""
        return is_enough(self.objects, self.images)


class Evidence(_Schema):
    """The support of the means over all, the old and the new classes, and of each class."""

    all: Support
    old: Support | None = None
    new: Support | None = None
    per_class: dict[str, Support]


class _Metrics(_Schema):
    """The figures of a class, or their means. "AP" is the mean over IoU 0.5 to 0.95."""

    AP50: float | None
    AP50_all_point: float | None = None
    AP75: float | None = None
    AP: float | None = None
    precision: float | None = None
    recall: float | None = None
    F1: float | None = None
    forgetting: float | None = None  # The fall of AP50 from its best at any earlier step.


class ClassScores(_Metrics):
    """The scores of one class. Its precision, recall, F1 and counts are those at `threshold`."""

    threshold: float | None = None
    found: int | None = None
    false: int | None = None
    best_threshold: float | None = None  # The one that would give `best_F1` on these images.
    best_F1: float | None = None


class Confusion(_Schema):
    """Counts by true class in the rows, and by detected class in the columns.

    Both follow `classes`, and end with one more entry for the background.
    """

    classes: list[str]
    counts: list[list[int]]

    @model_validator(mode="after")
    def _require_square(self) -> Self:
        if {len(self.counts), *map(len, self.counts)} != {len(self.classes) + 1}:
            raise ValueError("there must be a row and a column for each class and the background")
        return self


class Scores(_Metrics):
    """One model's mAP on one dataset. "Old" classes are the base's, and "new" ones all others."""

    AP50_old: float | None = None
    AP50_new: float | None = None
    AP50_all_point_old: float | None = None
    AP50_all_point_new: float | None = None
    AP_old: float | None = None
    AP_new: float | None = None
    mask_AP50: float | None = None
    mask_AP: float | None = None
    ap_rule: Literal["voc", "coco"] = "voc"
    proposals: str | None = None  # The source of a Fast R-CNN's proposals.
    per_class: dict[str, ClassScores]
    errors: dict[str, dict[str, float]] = {}  # As `error_breakdown` returns them.
    evidence: Evidence | None = None  # Version 1 has none, and nor has it the fields below.
    # Where the thresholds behind precision, recall, F1 and the confusion matrix are from.
    thresholds: Literal["default", "stored", "picked here"] = "default"
    pr_curves: dict[str, list[float]] = {}  # The precision at recalls of 0, 1, ... 100%.
    confusion: Confusion | None = None

    @property
    def scored_classes(self) -> list[str]:
        """The classes that have an AP."""
        return [name for name, scores in self.per_class.items() if scores.AP50 is not None]

    def class_ap(self, name: str) -> float | None:
        """Return the AP50 of a class, or None if the model or the labels lack the class."""
        return self.per_class[name].AP50 if name in self.per_class else None

    def objects(self, name: str) -> int:
        """Return the number of a class's objects, or 0 if that was not recorded."""
        support = self.support("AP50", name)
        return support.objects if support else 0

    def is_supported(self, name: str) -> bool:
        """Return whether a class has an AP, and is not known to have too few objects for it."""
        support = self.support("AP50", name)
        return self.class_ap(name) is not None and (support is None or support.is_enough)

    def support(self, key: str, name: str | None = None) -> Support | None:
        """Return the support of a mean such as "AP50_new" or, given its `name`, of a class."""
        if self.evidence is None:
            return None
        if name is not None:
            return self.evidence.per_class.get(name)
        if key == "forgetting":
            own = [x for x, scores in self.per_class.items() if scores.forgetting is not None]
            if parts := [self.evidence.per_class[x] for x in own if x in self.evidence.per_class]:
                objects, images = sum(x.objects for x in parts), max(x.images for x in parts)
                return Support(objects=objects, images=images, intervals={})
        if key.endswith(("_old", "forgetting")):
            return self.evidence.old
        return self.evidence.new if key.endswith("_new") else self.evidence.all

    def without_unsupported_means(self) -> Self:
        """Return a copy whose means are None where they would rest on too few objects.

        Each class keeps its scores, which are shown with their count and their interval.
        """
        scores = self.model_copy(deep=True)
        for key in self.model_fields_set:
            support = scores.support(key) if "AP" in key or key in _Metrics.model_fields else None
            if support and not support.is_enough:
                setattr(scores, key, None)
                support.intervals = {}
        return scores


class _Step(_Schema):
    step: int
    new_classes: list[str]
    dataset: str
    folder: str | None = None  # The model folder, relative to the results file.
    weights: str | None = None  # A checkpoint that was evaluated in place of the step's model.
    images_hash: str | None = None  # Of the content of the images, for `train` and `add`.


class StepScores(Scores, _Step):
    """The scores of one step on one dataset. A model's first training is its step 0."""

    def is_on_same_objects(self, other: "StepScores", name: str) -> bool:
        """Return whether a class's AP here and in `other` can be compared."""
        mine, others = ((x.images_hash, x.ap_rule, x.objects(name)) for x in (self, other))
        return self.images_hash is not None and mine == others


class ClassRetention(_Schema):
    """How many of the previous model's detections the new one kept; see `Comparison.retention`."""

    retention: float | None
    detections: int
    taken_over: int | None = None  # Version 1 has neither this count nor the next.
    added: int | None = None


class Retention(ClassRetention):
    """The retention over all the earlier classes, and that of each."""

    pictures: int  # The number of images. Stored files have it under this name.
    trial: bool = False  # It was measured on a second model, trained without those images.
    per_class: dict[str, ClassRetention]
    unseen: list[str] = []
    mask_iou: float | None = None
    refuted: dict[str, list[int]] = {}  # By old class, the false detections before and after.


class Regression(_Schema):
    """An image whose detections changed, with two drawings that lie beside the results file."""

    file: str
    lost: list[str]  # The class of each lost detection.
    before: str
    after: str


class Example(_Schema):
    """A crop of a detection or of a missed object, whose image lies beside the results file."""

    name: str  # The class.
    kind: Literal["right", "missed", "false"]
    file: str  # The name of the image that it is cut from.
    image: str
    score: float | None = None
    other: str | None = None  # The class that a miss was taken for, or a false detection lies on.


class Results(_Schema):
    """The contents of results.json, which has an entry in `steps` for each step and dataset.

    After `ilod add`, those steps are the previous and the new model, scored on the same images.
    """

    format_version: int = FORMAT_VERSION
    method: str | None
    seed: int | None
    device: str | None = None
    class_names: list[str] | None = None
    steps: list[StepScores]
    retention: Retention | None = None
    regressions: list[Regression] = []
    examples: list[Example] = []
    # Only `train`, `add` and `edit` set the fields from here on, and `class_names`.
    new_classes: list[str] | None = None  # Those that this training added.
    known_classes: list[str] = []  # Those that the model had, and that it was given labels of.
    look_alikes: dict[str, list[str]] = {}  # By old class, the new ones that were taken for it.
    replayed: int = 0  # The number of old images that were trained on.
    shortfalls: dict[str, str] = {}  # How the model fails "min_ap" and "min_retention", if it does.
    lineage: list[str] = []  # A hash of each model that led to this one, and lastly of this one.
    history: list[StepScores] = []  # The earlier steps, as they were scored in their time.

    @property
    def last_steps(self) -> list[StepScores]:
        """The last step's scores on each dataset."""
        return [step for step in self.steps if step.step == self.steps[-1].step]

    @property
    def taught_classes(self) -> list[str]:
        """The classes that the last step added or, if it added none, was given labels of."""
        if self.new_classes is None:
            return self.steps[-1].new_classes if self.steps else []
        return self.new_classes or self.known_classes

    def fall(self, step: StepScores, name: str) -> float | None:
        """Return a class's forgetting at one of the steps, even if version 0.1.0 left it out."""
        if (ap := step.class_ap(name)) is None:
            return None
        if (stated := step.per_class[name].forgetting) is not None or step not in self.steps:
            return stated
        ordered = sorted(self.steps, key=lambda x: x.step)
        count, index = len(self.last_steps), ordered.index(step)
        earlier = [x.class_ap(name) for x in ordered[index % count : index : count]]
        known = [value for value in earlier if value is not None]
        return max(known) - ap if known else None

    @field_validator("format_version")
    @classmethod
    def _require_known(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError("a newer ilod wrote it; upgrade ilod")
        return version

    @classmethod
    def load(cls, file: Path) -> Self:
        """Read a results file of any version, or raise an `InputError` that says what is wrong."""
        try:
            return cls.model_validate_json(printable_json(file.read_bytes()))
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from error
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            place = f" (at {'.'.join(map(str, first['loc']))})" if first["loc"] else ""
            raise InputError(f"{file} cannot be read: {cause}{place}.") from error

    def save(self, file: Path) -> dict[str, Any]:
        """Write the results from the main process.

        Args:
            file: where to. If it holds anything but results, a numbered name is taken instead.

        Returns:
            The contents of the file, and its path under "file".
        """
        from detectron2.utils import comm  # Not at the top, because it loads PyTorch.

        file = next(filter(_is_free_for_results, numbered(file)))
        contents = {"format_version": FORMAT_VERSION} | self.as_dict()
        if comm.is_main_process():
            write_json(file, contents)
        return contents | {"file": str(file)}


def is_enough(objects: int, images: int) -> bool:
    """Return whether so many objects, in so many images, are enough to report an mAP."""
    return objects >= _MIN_OBJECTS and images >= _MIN_IMAGES


def best_supported[S: Scores](sets: Sequence[S], name: str) -> S | None:
    """Of a model's scores on several datasets, return those with most objects of a class."""
    scored = [scores for scores in sets if scores.class_ap(name) is not None]
    return max(scored, key=lambda scores: scores.objects(name), default=None)


def add_forgetting(steps: Sequence[Scores], bests: Mapping[str, float] | None = None) -> None:
    """Set `forgetting`: each earlier class's fall from its best AP50, and each step's mean fall.

    Args:
        steps: one model's scores on one dataset, in the order of its steps.
        bests: the best AP50 by class, from any steps before these.
    """
    best = dict(bests or {})
    for step in steps:
        falls = []
        for name, scores in step.per_class.items():
            if scores.AP50 is None:
                continue
            if name in best:
                scores.forgetting = best[name] - scores.AP50
                falls.append(scores.forgetting)
            best[name] = max(scores.AP50, best.get(name, scores.AP50))
        step.forgetting = fmean(falls) if falls else None


def _is_free_for_results(path: Path) -> bool:
    try:  # The results of every version have these keys.
        return json.loads(path.read_bytes()).keys() >= {"format_version", "method", "steps"}
    except FileNotFoundError:
        return True
    except (OSError, ValueError, AttributeError, RecursionError):
        return False
