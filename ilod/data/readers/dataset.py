"""What every reader returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

__all__ = ["Dataset", "Problem", "Record"]

Record = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """Something that was skipped, repaired or is worth a look. `kind` is a fixed phrase."""

    file: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.file}: {self.kind}: {self.detail}"


@dataclass
class Dataset:
    """One split of a data set.

    `records` are Detectron2's standard dicts. Sizes and boxes (XYXY, 0-based pixels) are those of
    the picture as displayed, and `category_id` is an index into `class_names`.
    """

    class_names: list[str]
    records: list[Record] = field(repr=False)
    problems: list[Problem] = field(repr=False)
    format: str
    root: Path
    split: str | None
