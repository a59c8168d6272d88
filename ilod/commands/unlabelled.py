"""`ilod inspect --model`: estimating the unlabelled old objects, as in the paper's section 6.5."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data import Dataset, class_key, load_dataset
from ..data.protocol import training_records
from ..data.summary import inspect_dataset, missing_figures
from ..errors import InputError
from ..evaluation.detections import GroundTruth, best_overlap
from ..evaluation.retention import CONFIDENT
from ..predictor import Detector

__all__ = ["estimate_unlabelled", "inspect_with_model"]


def inspect_with_model(
    path: str | Path, detector: Detector, split: str | None, new: Sequence[str] | None
) -> dict[str, Any]:
    """Return the summary of `inspect_dataset`, with `estimate_unlabelled` as "estimated".

    Args:
        path: the dataset.
        detector: a model of the old classes.
        split: by default the training split.
        new: the classes that are to be added; by default those that the model lacks.
    """
    summary, known = inspect_dataset(path, split, new), set(map(class_key, detector.class_names))
    dataset = load_dataset(path, summary["split"])
    if new is None:
        new = [k for k, x in summary["classes"].items() if x["boxes"] and class_key(k) not in known]
        if not new:
            raise InputError(f"{path}: the model knows all of its classes. Name some with --new.")
        summary = inspect_dataset(path, split, new)
    return summary | {"estimated": estimate_unlabelled(detector, dataset, new)}


def estimate_unlabelled(detector: Detector, dataset: Dataset, new: Sequence[str]) -> dict[str, Any]:
    """Count the model's confident detections as the old objects in the images of `new`.

    A detection that lies on a labelled new object is the model's mistake, and does not count.

    Returns:
        The counts of `missing_figures`, and under "per_class" the number for each old class.
    """
    records, new_keys = training_records(dataset, new, new), set(map(class_key, new))
    ground_truth = GroundTruth.of(records)
    detections = detector.detect_records(records, "Looking for old objects")
    detections = detections[detections.scores >= CONFIDENT]
    detections = detections[best_overlap(detections, ground_truth[~ground_truth.crowd])[0] <= 0.5]
    names = [detector.class_names[index] for index in detections.classes]
    missing = [name for name in names if class_key(name) not in new_keys]
    by_class = dict(Counter(missing).most_common())
    return missing_figures(len(records), len(ground_truth), missing) | {"per_class": by_class}
