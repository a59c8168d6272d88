"""`ilod eval`: a model's AP on a data set, with classes matched by name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import say
from ..data import Dataset, class_key
from ..data.catalog import register
from ..data.protocol import relabel
from ..detector import Detector
from ..errors import InputError
from ..model_folder import ModelFolder
from .labels import box_counts, load_for_testing

__all__ = ["evaluate"]


def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """AP in percent, overall and under "per_class". A class with no boxes in the data has None."""
    detector = Detector.open(model, config, class_names, settings)
    dataset, folder = (
        load_for_testing(data, split, rename or {}),
        ModelFolder.of(detector.cfg.MODEL.WEIGHTS),
    )
    if folder is not None and split is None:
        dataset = _unseen(dataset, folder)
    known, counts = set(map(class_key, detector.class_names)), box_counts(dataset)
    labelled = [name for name in dataset.class_names if counts[class_key(name)]]
    unknown = [name for name in labelled if class_key(name) not in known]
    if len(unknown) == len(labelled):
        raise InputError(
            f"{data} has no box of a class that the model knows. It has {labelled}, and the model "
            f"{detector.class_names}. --rename can match them."
        )
    if unknown:
        say(f"Not scored, as the model does not know them: {', '.join(unknown)}")
    base = len(folder.steps[0]["new_classes"]) if folder else len(known)
    records = relabel(dataset, detector.class_names)
    register("ilod_evaluated", lambda: records, detector.class_names, num_base_classes=base)
    results, _ = detector.evaluate("ilod_evaluated", "Evaluating")
    return results | {"split": dataset.split, "images": len(records), "unknown_classes": unknown}


def _unseen(dataset: Dataset, folder: ModelFolder) -> Dataset:
    """Without the pictures that the model was trained on, unless those are all there is."""
    if not folder.split.is_file():
        return dataset
    trained = set(json.loads(folder.split.read_bytes())["train"])
    records = [record for record in dataset.records if record["file_name"] not in trained]
    if not records:
        say("The model was trained on all of these pictures, so its AP here flatters it.")
    elif left_out := len(dataset.records) - len(records):
        say(f"Leaving out {left_out} pictures that the model was trained on.")
    return replace(dataset, records=records or dataset.records)
