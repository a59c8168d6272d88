"""An evaluator's output, in the layout of `experiment.results.Scores`."""

import math
from typing import Any

from detectron2.data import MetadataCatalog

from .evaluator import METRICS

__all__ = ["as_scores", "conditions"]


def as_scores(evaluation: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Return an evaluation's means, "per_class" scores and "errors", with None in place of NaN."""
    metrics = [metric for metric in METRICS if f"class_{metric}" in evaluation]
    per_class = {
        name: {metric: _number(evaluation[f"class_{metric}"][name]) for metric in metrics}
        for name in evaluation["class_AP50"]
    }
    errors = {key.removeprefix("errors_"): x for key, x in evaluation.items() if "errors_" in key}
    means = {key: _number(value) for key, value in evaluation["bbox"].items()}
    return means | {"per_class": per_class, "errors": errors}


def conditions(dataset: str) -> dict[str, Any]:
    """Return a dataset's "ap_rule", unless it is VOC's, and the source of any fixed "proposals"."""
    metadata = MetadataCatalog.get(dataset)
    values = {key: metadata.get(key) for key in ("ap_rule", "proposals")}
    return {key: value for key, value in values.items() if value not in (None, "voc")}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
