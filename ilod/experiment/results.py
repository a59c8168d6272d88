"""The schema of results.json, and the one place where that file is written and read.

Scores are in percent, and None where they cannot be known. A field that was never set is left out
of the file. Reading results does not load PyTorch.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ..checkpoint.version import FORMAT_VERSION
from ..errors import InputError
from ..utils.files import printable_json, write_json
from ..utils.ownership import numbered

__all__ = [
    "Regression",
    "Results",
    "Retention",
    "Scores",
    "StepScores",
    "add_forgetting",
    "is_enough",
]

_MIN_OBJECTS, _MIN_IMAGES = 10, 3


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


class Evidence(_Schema):
    """The support of the means over all, the old and the new classes, and of each class."""

    all: Support
    old: Support | None = None
    new: Support | None = None
    per_class: dict[str, Support]


class ClassScores(_Schema):
    """The AP of one class. "AP" is the mean over IoU 0.5 to 0.95."""

    AP50: float | None
    AP50_all_point: float | None = None
    AP75: float | None = None
    AP: float | None = None


class Scores(ClassScores):
    """One model's mAP on one dataset. "Old" classes are the base's, and "new" ones all others."""

    AP50_old: float | None = None
    AP50_new: float | None = None
    AP50_all_point_old: float | None = None
    AP50_all_point_new: float | None = None
    AP_old: float | None = None
    AP_new: float | None = None
    mask_AP50: float | None = None
    mask_AP: float | None = None
    forgetting: float | None = None
    ap_rule: Literal["voc", "coco"] = "voc"
    proposals: str | None = None  # The source of a Fast R-CNN's proposals.
    per_class: dict[str, ClassScores]
    errors: dict[str, dict[str, float]] = {}  # As `error_breakdown` returns them.
    evidence: Evidence | None = None  # Version 1 has none.

    def support(self, key: str, name: str | None = None) -> Support | None:
        """Return the support of a mean such as "AP50_new" or, given its `name`, of a class."""
        if self.evidence is None:
            return None
        if name is not None:
            return self.evidence.per_class.get(name)
        if key.endswith(("_old", "forgetting")):
            return self.evidence.old
        return self.evidence.new if key.endswith("_new") else self.evidence.all

    def without_unsupported_means(self) -> Self:
        """Return a copy whose means are None where they would rest on too few objects.

        Each class keeps its scores, which are shown with their count and their interval.
        """
        scores = self.model_copy(deep=True)
        for key in self.model_fields_set:
            support = scores.support(key) if "AP" in key or key == "forgetting" else None
            if support and not is_enough(support.objects, support.images):
                setattr(scores, key, None)
                support.intervals = {}
        return scores


class _Step(_Schema):
    step: int
    new_classes: list[str]
    dataset: str
    folder: str | None = None  # The model folder, relative to the results file.
    weights: str | None = None  # A checkpoint that was evaluated in place of the step's model.


class StepScores(Scores, _Step):
    """The scores of one step of a protocol on one dataset."""


class ClassRetention(_Schema):
    """How many of the old model's detections the new one kept; see `Comparison.retention`."""

    retention: float | None
    detections: int
    taken_over: int | None = None  # Version 1 has neither this count nor the next.
    added: int | None = None


class Retention(ClassRetention):
    """The retention over all the old classes, and that of each."""

    pictures: int  # The number of images. Stored files have it under this name.
    trial: bool = False  # It was measured on a second model, trained without those images.
    per_class: dict[str, ClassRetention]
    unseen: list[str] = []
    mask_iou: float | None = None


class Regression(_Schema):
    """An image whose detections changed, with two drawings that lie beside the results file."""

    file: str
    lost: list[str]  # The class of each lost detection.
    before: str
    after: str


class Results(_Schema):
    """The contents of results.json, which has an entry in `steps` for each step and dataset."""

    format_version: int = FORMAT_VERSION
    method: str | None
    seed: int | None
    device: str | None = None
    class_names: list[str] | None = None
    steps: list[StepScores]
    retention: Retention | None = None
    regressions: list[Regression] = []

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


def add_forgetting(steps: Sequence[Scores]) -> None:
    """Set each step's `forgetting`: the mean fall of the earlier classes from their best AP50."""
    best: dict[str, float] = {}
    for step in steps:
        current = {name: ap.AP50 for name, ap in step.per_class.items() if ap.AP50 is not None}
        falls = [best[name] - ap for name, ap in current.items() if name in best]
        step.forgetting = fmean(falls) if falls else None
        best |= {name: max(ap, best.get(name, ap)) for name, ap in current.items()}


def _is_free_for_results(path: Path) -> bool:
    try:  # The results of every version have these keys.
        return json.loads(path.read_bytes()).keys() >= {"format_version", "method", "steps"}
    except FileNotFoundError:
        return True
    except (OSError, ValueError, AttributeError, RecursionError):
        return False
