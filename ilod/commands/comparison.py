"""What a model gained and lost by `ilod add`, on pictures that it was not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ..data import IMAGE_SUFFIXES, Dataset, class_key, find_splits
from ..data.catalog import register
from ..data.identity import content_hashes
from ..data.protocol import relabel
from ..data.readers.dataset import Record
from ..data.readers.images import image_size
from ..data.seen import Seen
from ..errors import InputError
from ..evaluation.detections import Detections, GroundTruth
from ..evaluation.results import with_forgetting, without_thin_means
from ..evaluation.retention import Comparison
from ..predictor import Detector
from ..report.images import save_regressions
from ..utils.console import say
from ..utils.paths import portable
from .datasets import labelled_classes, load_for_testing, with_groups
from .inputs import find_files
from .training_data import TrainingData

__all__ = ["JudgedSet", "judge", "read_check", "sets_to_judge", "shortfalls"]

_ENOUGH_DETECTIONS = 10


@dataclass
class JudgedSet:
    """Images on which the old and the new model are compared."""

    title: str
    records: list[Record]
    labelled: Sequence[str]  # The classes whose objects are all annotated.
    scored: bool = True  # For AP as well as for retention. Never if a step was trained on them.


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


def sets_to_judge(
    lesson: TrainingData, checks: Mapping[str, Dataset], seen: Seen
) -> list[JudgedSet]:
    """Gather the validation images and those of --check.

    Args:
        lesson: the training in hand.
        checks: datasets by their paths.
        seen: what the old model was trained on. Such images count for retention, but not for AP.
    """
    sets = [JudgedSet("validation", lesson.val, lesson.labelled)]
    for path, dataset in checks.items():
        records, labelled = relabel(dataset, lesson.class_names), labelled_classes(dataset)
        trained = seen.among(dataset.records) if labelled else np.ones(len(records), bool)
        if labelled and trained.any():
            say(f"{path}: the old model was trained on {trained.sum()} images, so AP omits them.")
        title = portable(path if ".." not in Path(path).parts else str(Path(path).resolve()))
        title += f" ({len(sets) // 2 + 1})" * any(one.title == title for one in sets)
        sets.append(JudgedSet(title, with_groups(list(compress(records, ~trained))), labelled))
        sets.append(JudgedSet(title, list(compress(records, trained)), labelled, scored=False))
    return [one for one in sets if one.records]


def judge(old: Detector, new: Detector, sets: Sequence[JudgedSet], out: Path) -> dict[str, Any]:
    """Compare a model with the one that it grew from. Only one is loaded at a time.

    Returns:
        "steps" has the AP before and after on each scored set. "retention" is over all the images,
        and "regressions" describes the drawings of the worst that are saved under `out`.
    """
    (old_rows, before), (new_rows, after) = (_measure(model, old, sets) for model in (old, new))
    rows = [row for pair in zip(old_rows, new_rows, strict=True) for row in with_forgetting(pair)]

    records = [record for one in sets for record in one.records]
    known = [set(map(class_key, one.labelled)) for one in sets]
    complete = np.array([[class_key(name) in own for name in new.class_names] for own in known])
    labelled = np.repeat(complete, [len(one.records) for one in sets], 0) if sets else False
    distinct = np.unique(content_hashes(records), return_index=True)[1]  # Sets may share images.
    before, after = (found[np.isin(found.image, distinct)] for found in (before, after))
    comparison = Comparison.of(
        before, after, GroundTruth.of(records), labelled, len(old.class_names)
    )
    retention = comparison.retention(old.class_names, len(distinct))
    return {
        "steps": list(map(without_thin_means, rows)),
        "retention": retention | {"trial": False},
        "regressions": save_regressions(out, records, comparison, new.class_names),
    }


def _measure(
    model: Detector, old: Detector, sets: Sequence[JudgedSet]
) -> tuple[list[dict[str, Any]], Detections]:
    """A row for each scored set, and the detections with the images of all sets numbered on."""
    count, known = len(model.class_names), len(old.class_names)
    step: dict[str, Any] = {"step": 0, "new_classes": old.class_names}
    if model is not old:
        step = {"step": 1, "new_classes": model.class_names[known:], "folder": "."}
    rows, parts, first = [], [], 0
    for one in sets:
        title = f"The {'old' if model is old else 'new'} model on {one.title}"
        if one.scored and any(record["annotations"] for record in one.records):
            own = [
                x | {"annotations": [box for box in x["annotations"] if box["category_id"] < count]}
                for x in one.records
            ]
            metadata = {"num_base_classes": known, "ap_rule": model.cfg.ILOD.PROTOCOL.AP_RULE}
            register("ilod_judged", own.copy, model.class_names, **metadata)
            results, found = model.evaluate("ilod_judged", title)
            rows.append(step | {"dataset": one.title} | results)
        else:
            found = model.find(one.records, title)
        parts.append(replace(found, image=found.image + first))
        first += len(one.records)
    model.release()
    return rows, Detections.join(parts)


def shortfalls(retention: dict[str, Any], level: float) -> Sequence[str]:
    """Why a retention is not good enough, for a `level` in percent; nothing if it is."""
    if not retention["detections"]:
        return [
            "the old model detects nothing in these images; pass --check with some that it does"
        ]
    shares = {"overall": retention} | {
        f"of {name!r}": share
        for name, share in retention["per_class"].items()
        if share["detections"] >= _ENOUGH_DETECTIONS
    }
    return [f"{x['retention']:.1f}% {what}" for what, x in shares.items() if x["retention"] < level]
