"""Evaluations as JSON-ready rows, and the forgetting between a protocol's steps."""

import math
from collections.abc import Sequence
from typing import Any

from detectron2.data import MetadataCatalog

from .evaluator import METRICS, mean

__all__ = ["as_row", "conditions", "with_forgetting"]

Row = dict[str, Any]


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
