"""A protocol's splits in Detectron2's DatasetCatalog. Registering reads no data."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.data.datasets.pascal_voc import CLASS_NAMES as VOC_CLASSES
from detectron2.structures import BoxMode

from ..errors import InputError
from ..utils.class_names import class_key
from .protocol import Protocol, ProtocolStep, relabel, training_records
from .readers.dataset import Dataset, Record
from .readers.load import load_dataset

__all__ = [
    "Source",
    "put",
    "read_split",
    "register",
    "register_builtin_splits",
    "register_split",
    "registered_classes",
    "with_old_classes",
]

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
COCO_INCREMENTS = [(75, 5), (70, 10), (40, 40), (75, 1, 1, 1, 1, 1)]
COCO_CLASSES = tuple(entry["name"] for entry in COCO_CATEGORIES if entry["isthing"])
_BUILT_IN = {
    "voc_2007": ("VOC2007", VOC_CLASSES),
    "voc_2012": ("VOC2012", VOC_CLASSES),
    "coco_2014": ("coco", COCO_CLASSES),
    "coco_2017": ("coco", COCO_CLASSES),
}
# Each data set's protocols, training splits, test splits and AP rule.
_REGISTERED = {
    "voc_2007": (VOC_INCREMENTS, ("train", "trainval"), ("test", "val"), "voc"),
    "coco_2014": (COCO_INCREMENTS, ("train2014+valminusminival2014",), ("minival2014",), "coco"),
    "coco_2017": (COCO_INCREMENTS, ("train2017",), ("val2017",), "coco"),
}


@dataclass(frozen=True)
class Source:
    """A data set on disk."""

    name: str
    path: Path
    known_classes: tuple[str, ...] = ()  # In the data's own order, if known without reading it.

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

    def classes(self, split: str, order: str = "alphabetical") -> tuple[str, ...]:
        """Those that have boxes in `split`, in "alphabetical" or the data's own "id" order."""
        names = self.known_classes
        if not names:
            dataset = read_split(self.path, split)
            used = {box["category_id"] for x in dataset.records for box in x["annotations"]}
            names = tuple(dataset.class_names[index] for index in sorted(used))
        return names if order == "id" else tuple(sorted(names, key=str.casefold))


@lru_cache(maxsize=4)
def read_split(path: Path, split: str) -> Dataset:
    """A protocol's steps all filter the same few splits, so each is parsed once.

    "a+b" stands for the pictures of two splits together.
    """
    if not path.exists():
        raise InputError(
            f"{path}: there is no data set here. Set DETECTRON2_DATASETS to the folder that holds "
            f"{path.name}; datasets/README.md says how to get the data."
        )
    if "+" in split:
        return _joined([read_split(path, part) for part in split.split("+")], split)
    return load_dataset(path, split, require_images=False)


def _joined(parts: list[Dataset], split: str) -> Dataset:
    names = list({class_key(name): name for part in parts for name in part.class_names}.values())
    records = [record for part in parts for record in relabel(part, names)]
    problems = [problem for part in parts for problem in part.problems]
    return replace(parts[0], class_names=names, records=records, problems=problems, split=split)


def register_builtin_splits() -> None:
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
    """Register one step's view of a split, and return its name."""
    tag = protocol.name
    if source.known_classes and protocol.classes != source.classes(split):
        order = hashlib.sha256(repr(protocol.classes).encode()).hexdigest()[:6]
        tag += "-id" if protocol.classes == source.known_classes else f"-{order}"
    if source.name in _REGISTERED and ap_rule != _REGISTERED[source.name][-1]:
        tag += f"-{ap_rule}"
    usual = "train" if split.startswith("train") else "test"
    name = f"{source.name}_{split}_{tag}_step{step.index}" + ("" if role == usual else f"_{role}")
    metadata: dict[str, Any] = {"num_base_classes": protocol.increments[0], "ap_rule": ap_rule}
    if (source.path / "ImageSets").is_dir() or source.name.startswith("voc_"):
        year = 2012 if source.name == "voc_2012" else 2007  # For Detectron2's VOC evaluator.
        metadata |= {"dirname": str(source.path), "year": year, "evaluator_type": "pascal_voc"}
    elif ap_rule == "coco":
        metadata["evaluator_type"] = "coco"
    load = partial(_load, source.path, split, step, role)
    register(name, load, step.classes, split=split, source=str(source.path), **metadata)
    return name


def register(
    name: str, load: Callable[[], list[Record]], classes: Sequence[str], **metadata: Any
) -> None:
    """Register records as the readers give them."""
    put(name, partial(_standard, load), metadata | {"thing_classes": list(classes)})


def registered_classes(dataset: str) -> list[str]:
    """Its `thing_classes`. Some loaders, COCO's among them, set those only once they have run."""
    if dataset in DatasetCatalog and not MetadataCatalog.get(dataset).get("thing_classes"):
        DatasetCatalog.get(dataset)
    if dataset not in DatasetCatalog or not MetadataCatalog.get(dataset).get("thing_classes"):
        raise InputError(
            f"No data set {dataset!r} with `thing_classes` is registered. "
            "ILOD.IMPORTS can name a file that registers it."
        )
    return list(MetadataCatalog.get(dataset).thing_classes)


def with_old_classes(dataset: str, old_classes: Sequence[str]) -> str:
    """Register a view of a registered data set that suits a model of `old_classes`, and name it.

    Its classes are those, and then the data's others. They are matched by name.
    """
    own = Dataset(registered_classes(dataset), DatasetCatalog.get(dataset), [], "", Path(), None)
    metadata = MetadataCatalog.get(dataset).as_dict()
    old = set(map(class_key, old_classes))
    classes = [*old_classes, *(x for x in own.class_names if class_key(x) not in old)]
    kept = {key: value for key, value in metadata.items() if key.startswith("keypoint_")}
    name = f"{dataset}_after_{len(old_classes)}"
    put(
        name,
        partial(relabel, own, classes),
        kept | {"thing_classes": classes, "num_base_classes": len(old_classes)},
    )
    return name


def put(name: str, load: Callable[[], list[Record]], metadata: dict[str, Any]) -> None:
    """Register a data set, in place of any earlier one of that name."""
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, load)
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
