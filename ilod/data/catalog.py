"""A protocol's splits in Detectron2's DatasetCatalog. Registering reads no data."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.pascal_voc import CLASS_NAMES as VOC_CLASSES
from detectron2.structures import BoxMode

from ..errors import InputError
from .protocol import Protocol, ProtocolStep, relabel, training_records
from .readers.dataset import Dataset, Record
from .readers.load import load_dataset

__all__ = ["Source", "read_split", "register", "register_builtin_splits", "register_split"]

# "train" has the step's new classes, "joint" all its classes, and "test" every picture too.
Role = Literal["train", "joint", "test"]

VOC_INCREMENTS = [
    (19, 1),
    (15, 5),
    (10, 10),
    (15, 1, 1, 1, 1, 1),
    (10, 2, 2, 2, 2, 2),
    (5, 5, 5, 5),
]
_BUILT_IN = {"voc_2007": ("VOC2007", VOC_CLASSES), "voc_2012": ("VOC2012", VOC_CLASSES)}


@dataclass(frozen=True)
class Source:
    """A data set on disk."""

    name: str
    path: Path
    known_classes: tuple[str, ...] = ()  # In alphabetical order, if known without reading it.

    @classmethod
    def find(cls, dataset: str) -> "Source":
        """A built-in name, a path under DETECTRON2_DATASETS, or any other path."""
        root = Path(os.getenv("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()
        if dataset in _BUILT_IN:
            folder, classes = _BUILT_IN[dataset]
            return cls(dataset, root / folder, classes)
        path = Path(dataset).expanduser()
        path = root / path if (root / path).exists() or not path.exists() else path.absolute()
        return cls(re.sub(r"\W+", "_", path.resolve().name).lower(), path)

    def classes(self, split: str) -> tuple[str, ...]:
        """The default order: those that have boxes in `split`, alphabetically."""
        if self.known_classes:
            return self.known_classes
        dataset = read_split(self.path, split)
        used = {box["category_id"] for record in dataset.records for box in record["annotations"]}
        return tuple(sorted((dataset.class_names[index] for index in used), key=str.casefold))


@lru_cache(maxsize=4)
def read_split(path: Path, split: str) -> Dataset:
    """A protocol's steps all filter the same few splits, so each is parsed once."""
    if not path.exists():
        raise InputError(
            f"{path}: there is no data set here. Set DETECTRON2_DATASETS to the folder that holds "
            f"{path.name}; datasets/README.md says how to get the data."
        )
    return load_dataset(path, split, require_images=False)


def register_builtin_splits() -> None:
    source = Source.find("voc_2007")
    splits: list[tuple[str, Role]] = [("test", "test"), ("val", "test")]
    splits += [(name, role) for name in ("train", "trainval") for role in ("train", "joint")]
    for increments in VOC_INCREMENTS:
        protocol = Protocol(VOC_CLASSES, increments)
        for step in protocol:
            for split, role in splits:
                register_split(source, protocol, step, split, role)


def register_split(
    source: Source, protocol: Protocol, step: ProtocolStep, split: str, role: Role
) -> str:
    """Register one step's view of a split, and return its name."""
    tag = protocol.name
    if source.known_classes and protocol.classes != source.known_classes:
        tag += "-" + hashlib.sha256(repr(protocol.classes).encode()).hexdigest()[:6]
    usual = "train" if split.startswith("train") else "test"
    name = f"{source.name}_{split}_{tag}_step{step.index}" + ("" if role == usual else f"_{role}")
    metadata: dict[str, Any] = {"num_base_classes": protocol.increments[0]}
    if (source.path / "ImageSets").is_dir() or source.name.startswith("voc_"):
        year = 2012 if source.name == "voc_2012" else 2007  # For Detectron2's VOC evaluator.
        metadata |= {"dirname": str(source.path), "year": year, "evaluator_type": "pascal_voc"}
    load = partial(_load, source.path, split, step, role)
    register(name, load, step.classes, split=split, source=str(source.path), **metadata)
    return name


def register(
    name: str, load: Callable[[], list[Record]], classes: Sequence[str], **metadata: Any
) -> None:
    """Register a data set, in place of any earlier one of that name."""
    metadata["thing_classes"] = list(classes)
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, partial(_standard, load))
    earlier = MetadataCatalog.get(name).as_dict()
    if any(earlier.get(key, value) != value for key, value in metadata.items()):
        MetadataCatalog.remove(name)
    MetadataCatalog.get(name).set(**metadata)


def _standard(load: Callable[[], list[Record]]) -> list[Record]:
    """Detectron2 knows no difficult objects, but it ignores crowds just as they should be."""
    return [
        record
        | {
            "annotations": [
                box
                | {
                    "bbox": list(box["bbox"]),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "iscrowd": box["iscrowd"] or box["difficult"],
                }
                for box in record["annotations"]
            ]
        }
        for record in load()
    ]


def _load(path: Path, split: str, step: ProtocolStep, role: Role) -> list[Record]:
    dataset = read_split(path, split)
    if role == "test":
        return relabel(dataset, step.classes)
    labelled = step.classes if role == "joint" else step.new_classes
    return training_records(dataset, step.classes, labelled)
