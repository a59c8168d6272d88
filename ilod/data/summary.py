"""The figures that describe a dataset before any training."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..utils.class_names import class_key
from .identity import source_image
from .protocol import is_ordinary
from .readers.dataset import Dataset, Problem, Record
from .readers.load import find_splits, load_dataset

__all__ = ["inspect_dataset", "load_training_labels", "missing_figures", "summarize"]

_SIDES = "width", "height"
SMALL, LARGE = 32, 96  # COCO's limits between small, medium and large, as a square's side.


def inspect_dataset(
    path: str | Path, split: str | None = None, new: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return what `ilod inspect` shows.

    Args:
        path: the dataset, as `load_dataset` takes it.
        split: as for `load_training_labels`.
        new: as for `summarize`.

    Returns:
        The result of `summarize`, with the names of the dataset's "splits".
    """
    return summarize(load_training_labels(path, split), new) | {"splits": find_splits(path).names}


def load_training_labels(path: str | Path, split: str | None = None) -> Dataset:
    """Read a split, by default trainval or else the training split. It may have no images at all.

    A dataset that has only some of its images is refused, as it would be for training.
    """
    split = split or ("trainval" if "trainval" in find_splits(path).names else None)
    dataset = load_dataset(path, split, require_images=False)
    present = [Path(record["file_name"]).is_file() for record in dataset.records]
    if not any(present):
        dataset.problems.append(Problem(str(path), "no images", "only the labels were found"))
    elif not all(present):
        dataset = load_dataset(path, split)
    return dataset


def summarize(dataset: Dataset, new: Sequence[str] | None = None) -> dict[str, Any]:
    """Count a dataset's images, boxes and problems.

    Args:
        dataset: one split.
        new: the classes of a planned step. If given, the result also says how many objects go
            unlabelled in that step's images, as in section 6.5 of the Faster ILOD paper.

    Returns:
        A dict that JSON can hold. With `new`, its "images" are those that the step trains on;
        "total_images" always counts them all.
    """
    records = dataset.records
    boxes: list[list[Record]] = [[] for _ in dataset.class_names]
    for annotation in (x for record in records for x in record["annotations"]):
        boxes[annotation["category_id"]].append(annotation)
    images = Counter(i for x in records for i in {box["category_id"] for box in x["annotations"]})
    summary = {
        "format": dataset.format,
        "root": str(dataset.root),
        "split": dataset.split,
        "images": len(records),
        "total_images": len(records),
        "source_images": len({source_image(record["file_name"]) for record in records}),
        "background_images": sum(not record["annotations"] for record in records),
        "boxes": sum(map(len, boxes)),
        "classes": {
            name: {
                "images": images[index],
                "boxes": len(boxes[index]),
                "difficult": sum(annotation["difficult"] for annotation in boxes[index]),
                "crowd": sum(annotation["iscrowd"] for annotation in boxes[index]),
                "box_sizes": _box_sizes(boxes[index]),
            }
            for index, name in enumerate(dataset.class_names)
        },
        "box_sizes": _box_sizes([annotation for group in boxes for annotation in group]),
        "image_sizes": {key: _min_median_max([x[key] for x in records]) for key in _SIDES},
        "problem_counts": dict(Counter(p.kind for p in dataset.problems).most_common()),
        "problems": [asdict(problem) for problem in dataset.problems],
    }
    return summary if new is None else summary | _unlabelled(dataset, new)


def _min_median_max(values: Sequence[float]) -> dict[str, float | None]:
    found = np.percentile(values, [0, 50, 100]).round(1).tolist() if values else [None] * 3
    return dict(zip(("min", "median", "max"), found, strict=True))


def _box_sizes(annotations: list[Record]) -> dict[str, float | None]:
    """Summarise the boxes' sizes. A size is the side, in pixels, of a square of the same area."""
    corners = (annotation["bbox"] for annotation in annotations)
    sides = [math.sqrt((x1 - x0) * (y1 - y0)) for x0, y0, x1, y1 in corners]
    return {
        **_min_median_max(sides),
        "small": sum(side < SMALL for side in sides),
        "medium": sum(SMALL <= side < LARGE for side in sides),
        "large": sum(side >= LARGE for side in sides),
    }


def missing_figures(images: int, own: int, missing: Sequence[Hashable]) -> dict[str, Any]:
    """Return the figures of the paper's section 6.5, by name.

    Args:
        images: the number of images that a step trains on.
        own: the number of labelled objects in them.
        missing: the class of each unlabelled object in them.
    """
    return {
        "images": images,
        "own_objects": own,
        "missing_objects": len(missing),
        "all_objects": own + len(missing),
        "missing_percent": round(100 * len(missing) / max(own + len(missing), 1), 2),
        "old_categories": len(set(missing)),
    }


def _unlabelled(dataset: Dataset, new: Sequence[str]) -> dict[str, Any]:
    index = {class_key(name): i for i, name in enumerate(dataset.class_names)}
    for name in new:
        if class_key(name) not in index:
            known = ", ".join(dataset.class_names)
            raise InputError(f"{dataset.root}: there is no class {name!r}. Classes: {known}.")
    own = {index[class_key(name)] for name in new}

    chosen = [
        record["annotations"]
        for record in dataset.records
        if any(a["category_id"] in own and is_ordinary(a) for a in record["annotations"])
    ]

    def figures(objects: list[Record]) -> dict[str, Any]:
        missing = [a["category_id"] for a in objects if a["category_id"] not in own]
        return missing_figures(len(chosen), len(objects) - len(missing), missing)

    objects = [annotation for annotations in chosen for annotation in annotations]
    missing = Counter(a["category_id"] for a in objects if a["category_id"] not in own)
    return {
        "missing_by_class": {dataset.class_names[i]: count for i, count in missing.most_common()},
        "new": [dataset.class_names[i] for i in sorted(own)],
        **figures(objects),
        "without_difficult": figures([a for a in objects if not a["difficult"]]),
    }
