"""Registering a protocol's splits in Detectron2's DatasetCatalog. Registering reads no data."""

import hashlib
import marshal
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.data.datasets.pascal_voc import CLASS_NAMES as VOC_CLASSES
from detectron2.structures import BoxMode

from ..errors import InputError
from ..utils.bulk import gc_paused
from ..utils.class_names import class_key
from .protocol import Protocol, ProtocolStep, relabel, training_records
from .readers.dataset import Dataset, Record
from .readers.load import load_dataset

__all__ = [
    "Source",
    "get_records",
    "put",
    "register",
    "register_builtin_splits",
    "register_split",
    "registered_classes",
    "with_old_classes",
]

# "train" labels a step's new classes, and "joint" all of its classes. Both keep only the images
# that have such objects. "test" labels all of the step's classes, and keeps every image.
Role = Literal["train", "joint", "test"]

VOC_INCREMENTS = [(19, 1), (15, 5), (10, 10), (15, *[1] * 5), (10, *[2] * 5), (5, 5, 5, 5)]
COCO_INCREMENTS = [(75, 5), (70, 10), (40, 40), (75, *[1] * 5)]
COCO_CLASSES = tuple(entry["name"] for entry in COCO_CATEGORIES if entry["isthing"])
_BUILT_IN = {
    "voc_2007": ("VOC2007", VOC_CLASSES),
    "voc_2012": ("VOC2012", VOC_CLASSES),
    "coco_2014": ("coco", COCO_CLASSES),
    "coco_2017": ("coco", COCO_CLASSES),
}
# Each dataset's protocols, training splits, test splits and AP rule.
_REGISTERED = {
    "voc_2007": (VOC_INCREMENTS, ("train", "trainval"), ("test", "val"), "voc"),
    "coco_2014": (COCO_INCREMENTS, ("train2014+valminusminival2014",), ("minival2014",), "coco"),
    "coco_2017": (COCO_INCREMENTS, ("train2017",), ("val2017",), "coco"),
}


@dataclass(frozen=True)
class Source:
    """A dataset on disk, from which a protocol takes its splits.

    Attributes:
        name: the start of the names under which its splits are registered.
        path: as `load_dataset` takes it.
        known_classes: its classes in the order of their ids, if they are known without reading it.
    """

    name: str
    path: Path
    known_classes: tuple[str, ...] = ()

    @classmethod
    def find(cls, dataset: str) -> "Source":
        """Return the source of a built-in name, a path under DETECTRON2_DATASETS, or any path."""
        root = Path(os.getenv("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()
        if dataset in _BUILT_IN:
            folder, classes = _BUILT_IN[dataset]
            return cls(dataset, root / folder, classes)
        path = Path(dataset).expanduser()
        path = root / path if (root / path).exists() or not path.exists() else path.absolute()
        return cls(re.sub(r"\W+", "_", path.resolve().name).lower(), path)

    def classes(self, split: str, order: str = "alphabetical") -> tuple[str, ...]:
        """Return the classes that have boxes in `split`, in "alphabetical" or "id" order."""
        names = self.known_classes
        if not names:
            dataset = self.read(split, masks=False)
            used = {box["category_id"] for x in dataset.records for box in x["annotations"]}
            names = tuple(dataset.class_names[index] for index in sorted(used))
        return names if order == "id" else tuple(sorted(names, key=str.casefold))

    @lru_cache(maxsize=8)  # noqa: B019 (Equal sources are meant to share their splits.)
    def read(self, split: str, *, masks: bool) -> Dataset:
        """Read a split, or "a+b" for two together, with or without its segmentations.

        Returns:
            A cached dataset, whose records may only be iterated over.
        """
        if not self.path.exists():
            raise InputError(
                f"{self.path}: there is no dataset here. Set DETECTRON2_DATASETS to the folder "
                f"that holds {self.path.name}; datasets/README.md says how to get the data."
            )
        if "+" in split:
            dataset = _joined([self.read(part, masks=masks) for part in split.split("+")], split)
        else:
            dataset = load_dataset(self.path, split, require_images=False, masks=masks)
        # Polygons are too large to unpack for each use, so all copies of a record share them.
        records: Any = dataset.records if masks else _PackedRecords(dataset.records)
        return replace(dataset, records=records)


def _joined(parts: list[Dataset], split: str) -> Dataset:
    names = list({class_key(name): name for part in parts for name in part.class_names}.values())
    records = [record for part in parts for record in relabel(part, names)]
    problems = [problem for part in parts for problem in part.problems]
    return replace(parts[0], class_names=names, records=records, problems=problems, split=split)


class _PackedRecords:
    """Keeps records serialised, in a fifth of the memory. Iterating yields new dicts."""

    def __init__(self, records: list[Record]) -> None:
        self.packed = list(map(marshal.dumps, records))

    def __iter__(self) -> Iterator[Record]:
        return map(marshal.loads, self.packed)


@dataclass(frozen=True)
class _StepLoader:
    """The function in DatasetCatalog for one step's view of a split. Each call makes new dicts."""

    source: Source
    split: str
    step: ProtocolStep
    role: Role

    @gc_paused()
    def __call__(self, masks: bool = True) -> list[Record]:
        dataset, classes = self.source.read(self.split, masks=masks), self.step.classes
        if self.role == "test":
            return _standardize(relabel(dataset, classes))
        labelled = classes if self.role == "joint" else self.step.new_classes
        return _standardize(training_records(dataset, classes, labelled))


def get_records(name: str, masks: bool) -> list[Record]:
    """Return `DatasetCatalog.get(name)`, much sooner if `masks` is False.

    A protocol's split then has no segmentations. Any other dataset is returned whole.
    """
    loader = DatasetCatalog.data.get(name)
    return loader(masks) if isinstance(loader, _StepLoader) else DatasetCatalog.get(name)


def register_builtin_splits() -> None:
    """Register the splits of every step of the shipped VOC and COCO protocols."""
    for dataset, (protocols, training, testing, ap_rule) in _REGISTERED.items():
        source = Source.find(dataset)
        splits: list[tuple[str, Role]] = [(name, "test") for name in testing]
        splits += [(name, role) for name in training for role in ("train", "joint")]
        for increments in protocols:
            protocol = Protocol(source.classes(training[0]), increments)
            for step in protocol:
                for split, role in splits:
                    register_split(source, protocol, step, split, role, ap_rule)


def register_split(
    source: Source,
    protocol: Protocol,
    step: ProtocolStep,
    split: str,
    role: Role,
    ap_rule: str = "voc",
) -> str:
    """Register one step's view of a split.

    Args:
        source: the dataset.
        protocol: the protocol that `step` belongs to.
        step: decides the classes.
        split: the split's name in the dataset.
        role: "train", "joint" or "test"; see `Role`.
        ap_rule: "voc" or "coco", for the evaluator.

    Returns:
        The registered name, such as "voc_2007_trainval_15+5_step1".
    """
    tag = protocol.name
    if source.known_classes and protocol.classes != source.classes(split):
        order = hashlib.sha256(repr(protocol.classes).encode()).hexdigest()[:6]
        tag += "-id" if protocol.classes == source.known_classes else f"-{order}"
    if source.name in _REGISTERED and ap_rule != _REGISTERED[source.name][-1]:
        tag += f"-{ap_rule}"
    usual = "train" if split.startswith("train") else "test"
    name = f"{source.name}_{split}_{tag}_step{step.index}" + ("" if role == usual else f"_{role}")
    metadata: dict[str, Any] = {"split": split, "source": str(source.path), "ap_rule": ap_rule}
    metadata |= {"thing_classes": list(step.classes), "num_base_classes": protocol.increments[0]}
    if (source.path / "ImageSets").is_dir() or source.name.startswith("voc_"):
        year = 2012 if source.name == "voc_2012" else 2007  # For Detectron2's VOC evaluator.
        metadata |= {"dirname": str(source.path), "year": year, "evaluator_type": "pascal_voc"}
    elif ap_rule == "coco":
        metadata["evaluator_type"] = "coco"
    put(name, _StepLoader(source, split, step, role), metadata)
    return name


def register(
    name: str, load: Callable[[], list[Record]], classes: Sequence[str], **metadata: Any
) -> None:
    """Register records that are in the readers' form. The catalog gives out copies of them.

    Args:
        name: replaces any dataset that is registered under it.
        load: returns the records.
        classes: the dataset's `thing_classes`.
        **metadata: further entries for MetadataCatalog.
    """

    def load_copies() -> list[Record]:
        return _standardize(
            [x | {"annotations": list(map(dict, x["annotations"]))} for x in load()]
        )

    put(name, load_copies, metadata | {"thing_classes": list(classes)})


def registered_classes(dataset: str) -> list[str]:
    """Return a dataset's `thing_classes`, after running its loader if that is what sets them."""
    if dataset in DatasetCatalog and not MetadataCatalog.get(dataset).get("thing_classes"):
        DatasetCatalog.get(dataset)
    if dataset not in DatasetCatalog or not MetadataCatalog.get(dataset).get("thing_classes"):
        raise InputError(
            f"No dataset {dataset!r} with `thing_classes` is registered. "
            "ILOD.IMPORTS can name a file that registers it."
        )
    return list(MetadataCatalog.get(dataset).thing_classes)


def with_old_classes(dataset: str, old_classes: Sequence[str]) -> str:
    """Register a view of a dataset whose classes begin with those of a trained model.

    Args:
        dataset: the name of a registered dataset.
        old_classes: the model's classes, in its order. The dataset's classes are matched to them by
            name, and its other classes follow.

    Returns:
        The name of the new dataset.
    """
    own = Dataset(registered_classes(dataset), DatasetCatalog.get(dataset), [], "", Path(), None)
    metadata = MetadataCatalog.get(dataset).as_dict()
    old = set(map(class_key, old_classes))
    classes = [*old_classes, *(x for x in own.class_names if class_key(x) not in old)]
    kept = {key: value for key, value in metadata.items() if key.startswith("keypoint_")}
    name = f"{dataset}_after_{len(old_classes)}"
    kept |= {"thing_classes": classes, "num_base_classes": len(old_classes)}
    put(name, partial(relabel, own, classes), kept)
    return name


def put(name: str, load: Callable[[], list[Record]], metadata: dict[str, Any]) -> None:
    """Register a loader and its metadata, in place of any earlier dataset of that name."""
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, load)
    earlier = MetadataCatalog.get(name).as_dict()
    if any(earlier.get(key, value) != value for key, value in metadata.items()):
        MetadataCatalog.remove(name)
    MetadataCatalog.get(name).set(**metadata)


def _standardize(records: list[Record]) -> list[Record]:
    """Bring copies of the readers' dicts into the form that Detectron2 expects, in place."""
    mode = BoxMode.XYXY_ABS
    for record in records:
        for box in record["annotations"]:
            box["bbox"], box["bbox_mode"] = list(box["bbox"]), mode
            # Detectron2 has no flag for difficult objects, but ignores crowds in the same way.
            box["iscrowd"] = box["iscrowd"] or box["difficult"]
    return records
