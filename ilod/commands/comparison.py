"""Measuring what a model gained and lost by `ilod add`, on images that it was not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.model_folder import ModelFolder, history
from ..data import Dataset, class_key, find_splits
from ..data.identity import content_hashes
from ..data.protocol import relabel
from ..data.readers.dataset import Record
from ..data.seen import Seen
from ..errors import InputError
from ..evaluation.detections import Detections, GroundTruth
from ..evaluation.retention import Comparison
from ..experiment.history import earlier_bests
from ..experiment.results import Results, Retention, add_forgetting
from ..predictor import Detector
from ..report.images import save_regressions
from ..utils.console import say
from ..utils.paths import portable
from .datasets import labelled_classes, list_images, load_for_testing, with_groups
from .scoring import ScoredSet, calibrate, score
from .training_data import TrainingData

__all__ = ["ComparisonSet", "compare_models", "comparison_sets", "read_check"]


@dataclass
class ComparisonSet:
    """Images on which the old and the new model are compared."""

    title: str
    records: list[Record]
    labelled: Sequence[str]  # The classes whose objects are all annotated.
    scored: bool = True  # For AP as well as for retention. Never if a step was trained on them.


def read_check(path: str | Path, rename: Mapping[str, str]) -> Dataset:
    """Read a --check path: a dataset's validation split, or else unlabelled images."""
    try:
        find_splits(path)
    except InputError:
        return list_images(path)
    return load_for_testing(path, None, rename)


def comparison_sets(
    prepared: TrainingData, checks: Mapping[str, Dataset], seen: Seen
) -> list[ComparisonSet]:
    """Gather the validation images and those of --check.

    Args:
        prepared: the data of the training in hand.
        checks: datasets by their paths.
        seen: what the old model was trained on. Such images count for retention, but not for AP.
    """
    sets = [ComparisonSet("validation", prepared.val, prepared.labelled)]
    for path, dataset in checks.items():
        records, labelled = relabel(dataset, prepared.class_names), labelled_classes(dataset)
        trained = seen.among(dataset.records) if labelled else np.ones(len(records), bool)
        if labelled and trained.any():
            say(f"{path}: AP omits the {trained.sum()} images that the model was trained on.")
        title = portable(path if ".." not in Path(path).parts else str(Path(path).resolve()))
        if any(one.title == title for one in sets):
            title += f" ({len(sets) // 2 + 1})"
        sets.append(ComparisonSet(title, with_groups(list(compress(records, ~trained))), labelled))
        sets.append(ComparisonSet(title, list(compress(records, trained)), labelled, scored=False))
    return [one for one in sets if one.records]


def compare_models(
    old: Detector,
    new: Detector,
    sets: Sequence[ComparisonSet],
    results: Results,
    folder: ModelFolder,
    trial: bool = False,
) -> None:
    """Compare a model with the one that it grew from. Only one is loaded at a time.

    Args:
        old: the model before `add`.
        new: the model after it.
        sets: the images to compare them on.
        results: gets both models' AP on each scored set, and the retention over all the images.
        folder: the saved model's, which gets its thresholds and the drawings for its report.
        trial: whether `new` only stands in for the model that is saved.
    """
    steps = history(old.cfg.MODEL.WEIGHTS, old.class_names)
    num_old, num_base = len(old.class_names), len(steps[0]["new_classes"])
    previous = {"step": len(steps) - 1, "new_classes": steps[-1]["new_classes"]}
    latest = {"step": len(steps), "new_classes": new.class_names[num_old:], "folder": "."}
    old_sets, before = _measure(old, "previous", sets, num_base, previous)
    new_sets, after = _measure(new, "new", sets, num_base, latest)
    new_steps = calibrate(folder, new_sets, old.thresholds, results)
    for pair in zip((one.scores for one in old_sets), new_steps, strict=True):
        add_forgetting(pair, earlier_bests(results.history, pair[0]))
        results.steps += [step.without_unsupported_means() for step in pair]

    records = [record for one in sets for record in one.records]
    keys = [set(map(class_key, one.labelled)) for one in sets]
    by_set = np.array([[class_key(name) in own for name in new.class_names] for own in keys])
    labelled = np.repeat(by_set, [len(one.records) for one in sets], 0) if sets else False
    distinct = np.unique(content_hashes(records), return_index=True)[1]  # Sets may share images.
    before, after = (x[np.isin(x.image, distinct)] for x in (before, after))
    comparison = Comparison.of(before, after, GroundTruth.of(records), labelled, num_old)
    retention = comparison.retention(old.class_names, len(distinct))
    results.retention = Retention(trial=trial, **retention)
    results.regressions = save_regressions(folder.path, records, comparison, new.class_names)


def _measure(
    model: Detector, name: str, sets: Sequence[ComparisonSet], num_base: int, step: dict[str, Any]
) -> tuple[list[ScoredSet], Detections]:
    """Return a model's scores on each scored set, and its detections in all the sets' images."""
    scored, parts, offset = [], [], 0
    for one in sets:
        title = f"The {name} model on {one.title}"
        if one.scored and any(record["annotations"] for record in one.records):
            scored.append(score(model, one.records, num_base, title, dataset=one.title, **step))
            detections = scored[-1].detections
        else:
            detections = model.detect_records(one.records, title)
        parts.append(replace(detections, image=detections.image + offset))
        offset += len(one.records)
    model.release()
    return scored, Detections.join(parts)
