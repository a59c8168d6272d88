"""Evaluations as JSON-ready rows, and the forgetting between a protocol's steps."""

import math
from collections.abc import Sequence
from typing import Any

from detectron2.data import MetadataCatalog

from .evaluator import METRICS, mean

__all__ = ["as_row", "conditions", "is_enough", "with_forgetting", "without_thin_means"]

Row = dict[str, Any]

_FEWEST_OBJECTS, _FEWEST_IMAGES = 10, 3


def as_row(evaluation: dict[str, dict[str, float]]) -> Row:
    """The evaluator's means, and its figures under "per_class". Unknown values are None."""
    metrics = [metric for metric in METRICS if f"class_{metric}" in evaluation]
    per_class = {
        name: {metric: _number(evaluation[f"class_{metric}"][name]) for metric in metrics}
        for name in evaluation["class_AP50"]
    }
    errors = {key.removeprefix("errors_"): x for key, x in evaluation.items() if "errors_" in key}
    means = {key: _number(value) for key, value in evaluation["bbox"].items()}
    return means | {"per_class": per_class, "errors": errors}


def conditions(dataset: str) -> Row:
    """What a data set's figures rest on: an "ap_rule" other than VOC's, and fixed "proposals"."""
    metadata = MetadataCatalog.get(dataset)
    found = {key: metadata.get(key) for key in ("ap_rule", "proposals")}
    return {key: value for key, value in found.items() if value not in (None, "voc")}


def is_enough(objects: int, images: int) -> bool:
    """Return whether so many objects, in so many images, can carry a headline figure."""
    return objects >= _FEWEST_OBJECTS and images >= _FEWEST_IMAGES


def without_thin_means(row: Row) -> Row:
    """Return a row whose means are None where they rest on too few objects.

    Each class keeps its figures, which are shown with their count and interval.
    """
    row = row | {"evidence": dict(row["evidence"])}
    for key in [key for key in row if key.startswith(("AP", "mask_AP", "forgetting"))]:
        age = "old" if key == "forgetting" else key[-3:] if key[-4:] in ("_old", "_new") else "all"
        own = row["evidence"][age]
        if not is_enough(own["objects"], own["images"]):
            row[key], row["evidence"][age] = None, own | {"intervals": {}}
    return row


def with_forgetting(rows: Sequence[Row]) -> list[Row]:
    """Add "forgetting": the mean fall of the earlier classes from their best AP50 so far."""
    best: dict[str, float] = {}
    extended = []
    for row in rows:
        now = {name: x["AP50"] for name, x in row["per_class"].items() if x["AP50"] is not None}
        fall = mean(best[name] - ap for name, ap in now.items() if name in best)
        extended.append(row | {"forgetting": _number(fall)})
        best |= {name: max(ap, best.get(name, ap)) for name, ap in now.items()}
    return extended


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
