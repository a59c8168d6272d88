"""Evaluations as JSON-ready rows, and the forgetting between a protocol's steps."""

import math
from collections.abc import Sequence
from typing import Any

from .evaluator import METRICS, mean

__all__ = ["as_row", "with_forgetting"]

Row = dict[str, Any]


def as_row(evaluation: dict[str, dict[str, float]]) -> Row:
    """The evaluator's means, and its figures under "per_class". Unknown values are None."""
    per_class = {
        name: {metric: _number(evaluation[f"class_{metric}"][name]) for metric in METRICS}
        for name in evaluation["class_AP50"]
    }
    errors = {key.removeprefix("errors_"): x for key, x in evaluation.items() if "errors_" in key}
    means = {key: _number(value) for key, value in evaluation["bbox"].items()}
    return means | {"per_class": per_class, "errors": errors}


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
