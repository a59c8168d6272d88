"""What a model gained and lost by `ilod add`, on pictures that it was not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data import IMAGE_SUFFIXES, Dataset, find_splits
from ..data.catalog import register
from ..data.readers.dataset import Record
from ..data.readers.images import image_size
from ..detector import Detector
from ..errors import InputError
from ..evaluation.results import with_forgetting
from ..evaluation.retention import Comparison
from ..evaluation.rows import Found, Truth
from ..report.pictures import save_regressions
from .inputs import find_files
from .labels import load_for_testing

__all__ = ["judge", "read_check", "shortfalls"]

_ENOUGH_DETECTIONS = 10


def read_check(path: str | Path, rename: Mapping[str, str]) -> Dataset:
    """A data set's validation split, or else the pictures under `path`, with no labels."""
    try:
        find_splits(path)
    except InputError:
        sizes = {str(file): image_size(file) for file in find_files([path], IMAGE_SUFFIXES)}
        records = [
            {"file_name": name, "image_id": name, "width": w, "height": h, "annotations": []}
            for name, (w, h) in sizes.items()
        ]
        return Dataset([], records, [], "pictures", Path(path), None)
    return load_for_testing(path, None, rename)


def judge(
    old: Detector, new: Detector, sets: Mapping[str, list[Record]], out: Path
) -> dict[str, Any]:
    """AP before and after on each labelled set, and the retention over all their pictures."""
    rows: list[dict[str, Any]] = []
    pictures: dict[str, Record] = {}
    found: tuple[list[Found], list[Found]] = [], []
    for title, records in sets.items():
        if not records:
            continue
        results = [_evaluate(model, old, records, title) for model in (old, new)]
        if any(record["annotations"] for record in records):
            rows += with_forgetting([row for row, _ in results])
        fresh = np.array([record["file_name"] not in pictures for record in records])
        number = len(pictures) + fresh.cumsum() - 1
        pictures |= {
            x["file_name"]: x for x, is_fresh in zip(records, fresh, strict=True) if is_fresh
        }
        for parts, (_, own) in zip(found, results, strict=True):
            parts.append(replace(own, image=number[own.image])[fresh[own.image]])

    records = list(pictures.values())
    comparison = Comparison.of(Found.join(found[0]), Found.join(found[1]), Truth.of(records))
    return {
        "steps": rows,
        "retention": comparison.retention(old.class_names, len(records)),
        "regressions": save_regressions(out, records, comparison, new.class_names),
    }


def _evaluate(
    model: Detector, old: Detector, records: list[Record], title: str
) -> tuple[dict[str, Any], Found]:
    count, known = len(model.class_names), len(old.class_names)
    own = [
        record | {"annotations": [x for x in record["annotations"] if x["category_id"] < count]}
        for record in records
    ]
    register("ilod_judged", lambda: own, model.class_names, num_base_classes=known)
    results, found = model.evaluate(
        "ilod_judged", f"The {'old' if model is old else 'new'} model on {title}"
    )
    if model is old:
        return {"step": 0, "new_classes": old.class_names, "dataset": title} | results, found
    row = {"step": 1, "new_classes": model.class_names[known:], "dataset": title, "folder": "."}
    return row | results, found


def shortfalls(retention: dict[str, Any], level: float) -> Sequence[str]:
    """Why a retention is not good enough, for a `level` in percent; nothing if it is."""
    if not retention["detections"]:
        return [
            "the old model detects nothing in these pictures; pass --check with some that it does"
        ]
    shares = {"overall": retention} | {
        f"of {name!r}": share
        for name, share in retention["per_class"].items()
        if share["detections"] >= _ENOUGH_DETECTIONS
    }
    return [f"{x['retention']:.1f}% {what}" for what, x in shares.items() if x["retention"] < level]
