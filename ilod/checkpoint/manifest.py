"""A model folder's ilod.json: its classes, its history and its thresholds. It loads no PyTorch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..utils.files import write_json
from ..utils.text import read_bytes
from .version import FORMAT_VERSION

__all__ = ["MANIFEST", "Manifest"]

MANIFEST = "ilod.json"


@dataclass(kw_only=True)
class Manifest:
    """The contents of ilod.json.

    Attributes:
        format_version: that of the ilod that wrote the folder.
        class_names: in index order.
        steps: the "method", "new_classes" and settings of each training. The steps' classes, one
            after the other, are `class_names`. A step lists the "edits" that followed it.
        thresholds: the score from which a class's F1 was best, for the classes that were measured.
    """

    format_version: int = FORMAT_VERSION
    class_names: list[str]
    steps: list[dict[str, Any]]
    thresholds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a manifest of any version, or raise an `InputError` that says what is wrong."""
        try:
            content = json.loads(read_bytes(path))
            if content["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer ilod wrote it; upgrade ilod")
            manifest = cls(
                format_version=content["format_version"],
                class_names=list(content["class_names"]),
                steps=list(content["steps"]),
                thresholds=dict(content.get("thresholds", {})),
            )
            for name, value in manifest.thresholds.items():  # Users may set these by hand.
                if name not in manifest.class_names:
                    raise ValueError(f"it has a threshold for {name!r}, which is not a class")
                if not (isinstance(value, int | float) and 0 <= value <= 1):
                    raise ValueError(f"the threshold of {name!r} is not a number from 0 to 1")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error
        return manifest

    def save(self, path: Path) -> None:
        """Write the manifest whole or not at all."""
        write_json(path, asdict(self))
