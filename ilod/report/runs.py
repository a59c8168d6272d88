"""Finding and reading the results that runs leave."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ..checkpoint.version import FORMAT_VERSION
from ..errors import InputError

__all__ = ["Run", "Step", "read_losses", "read_runs"]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class ClassScores(_Strict):
    AP50: float | None


class Support(_Strict):
    """What one class's figures, or a mean's, rest on."""

    objects: int
    images: int
    intervals: dict[str, tuple[float, float]]  # By metric, at 95%.


class Evidence(_Strict):
    """The support of the means over all, the old and the new classes, and of each class."""

    all: Support
    old: Support | None = None
    new: Support | None = None
    per_class: dict[str, Support]


class Step(_Strict):
    """One model on one data set. Figures are in percent, and None where they cannot be known."""

    step: int
    new_classes: list[str]
    dataset: str
    folder: str | None = None
    ap_rule: Literal["voc", "coco"] = "voc"
    proposals: str | None = None  # Where a Fast R-CNN's came from.
    per_class: dict[str, ClassScores]
    AP50: float | None
    AP50_old: float | None = None
    AP50_new: float | None = None
    AP50_all_point: float | None = None
    AP50_all_point_old: float | None = None
    AP50_all_point_new: float | None = None
    AP75: float | None = None
    AP: float | None = None
    AP_old: float | None = None
    AP_new: float | None = None
    forgetting: float | None = None
    errors: dict[str, dict[str, float]] = {}
    evidence: Evidence | None = None  # Version 1 has none.


class Kept(_Strict):
    retention: float | None
    detections: int
    taken_over: int | None = None  # Version 1 counted neither.
    added: int | None = None


class Retention(Kept):
    pictures: int
    trial: bool = (
        False  # It is that of a like model, trained without the images it was measured on.
    )
    per_class: dict[str, Kept]
    unseen: list[str] = []
    mask_iou: float | None = None


class Regression(_Strict):
    file: str
    before: str
    after: str
    lost: list[str]


class Results(_Strict):
    format_version: int
    method: str | None
    seed: int | None
    steps: list[Step] = Field(min_length=1)
    retention: Retention | None = None
    regressions: list[Regression] = []

    @field_validator("format_version")
    @classmethod
    def _require_known(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError("a newer ilod wrote it; upgrade ilod")
        return version


@dataclass(frozen=True)
class Run:
    file: Path  # Absolute, with no links.
    results: Results


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a results file, a run's folder, or a folder somewhere above several runs."""
    if not paths:
        raise InputError("Name at least one run to report on.")
    files = dict.fromkeys(file.resolve() for path in paths for file in _find(path))
    return [_read(file) for file in files]


def _find(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if path.is_file():
        return [path]
    if (path / "results.json").is_file():
        return [path / "results.json"]
    if found := sorted(path.rglob("results.json")):
        return found
    raise InputError(f"{path} holds no results.json, and nor do the folders in it.")


def _read(file: Path) -> Run:
    try:
        return Run(file, Results.model_validate_json(file.read_bytes()))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ") + (f" (at {place})" if place else "")
        raise InputError(f"{file} cannot be read: {cause}.") from error


def read_losses(run: Run, step: Step) -> dict[str, dict[int, float]]:
    """Each loss by iteration, counted from 1. Of those that a resume repeated, the last counts."""
    file = run.file.parent / (step.folder or "") / "metrics.json"
    if step.folder is None or not file.is_file():
        return {}
    losses: dict[str, dict[int, float]] = {}
    for line in file.read_bytes().splitlines():
        try:
            record = json.loads(line)
            for name, value in record.items():
                if name.startswith(("loss", "total_loss")) and math.isfinite(value):
                    losses.setdefault(name, {})[record["iteration"] + 1] = value
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # A training that is killed leaves half a line.
    return losses
