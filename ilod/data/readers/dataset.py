"""The types that every reader returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

__all__ = ["Dataset", "Problem", "Record"]

Record = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """Something in a dataset that was skipped, was repaired, or is worth a look.

    Attributes:
        file: where it was found.
        kind: one of the fixed phrases that docs/data.md lists.
        detail: which entry it concerns, in words.
    """

    file: str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.file}: {self.kind}: {self.detail}"


@dataclass
class Dataset:
    """One split of a dataset.

    Attributes:
        class_names: the names that each "category_id" indexes.
        records: Detectron2's standard dataset dicts. Sizes and boxes (XYXY, in 0-based pixels) are
            those of the image as displayed.
        problems: what was skipped or repaired.
        format: "voc", "coco" or "yolo".
        root: the dataset's folder.
        split: the split's name, or None if the dataset has no splits.
    """

    class_names: list[str]
    records: list[Record] = field(repr=False)
    problems: list[Problem] = field(repr=False)
    format: str
    root: Path
    split: str | None
