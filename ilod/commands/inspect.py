"""`ilod inspect --model`: section 6.5's figures for data whose old objects are not labelled."""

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
    """`inspect_dataset`, with "estimated". By default the classes new to the model are `new`."""
    summary, known = inspect_dataset(path, split, new), set(map(class_key, detector.class_names))
    dataset = load_dataset(path, summary["split"])
    if new is None:
        new = [k for k, x in summary["classes"].items() if x["boxes"] and class_key(k) not in known]
        if not new:
            raise InputError(f"{path}: the model knows all of its classes. Name some with --new.")
        summary = inspect_dataset(path, split, new)
    return summary | {"estimated": estimate_unlabelled(detector, dataset, new)}


def estimate_unlabelled(detector: Detector, dataset: Dataset, new: Sequence[str]) -> dict[str, Any]:
    """Take the model's confident detections for the old objects in the pictures of `new`.

    One that lies on a labelled new object is a mistake of the model's, and does not count.
    """
    records, own = training_records(dataset, new, new), set(map(class_key, new))
    truth, found = GroundTruth.of(records), detector.find(records, "Looking for old objects")
    found = found[found.scores >= CONFIDENT]
    found = found[best_overlap(found, truth[~truth.crowd])[0] <= 0.5]
    names = [detector.class_names[index] for index in found.classes]
    missing = [name for name in names if class_key(name) not in own]
    by_class = dict(Counter(missing).most_common())
    return missing_figures(len(records), len(truth), missing) | {"per_class": by_class}
