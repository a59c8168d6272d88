"""Precision, recall and F1 at a score threshold, their curves, and the confusion matrix.

Everything is at IoU 0.5. Rates are in percent, and thresholds are scores from 0 to 1.

Shapes: D detections of one class, K classes.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..config.honoured import MEASURING_THRESHOLD
from .matching import NO_MATCH, Matching
from .retention import CONFIDENT

__all__ = ["confusion_matrix", "threshold_array", "with_precision_recall"]

_RECALLS = np.linspace(0, 1, 101)
_RATES = "precision", "recall", "F1"


def threshold_array(thresholds: Mapping[str, float], class_names: Sequence[str]) -> np.ndarray:
    """Return the (K,) thresholds of some classes, with `CONFIDENT` for one that has none."""
    return np.array([thresholds.get(name, CONFIDENT) for name in class_names], float)


def with_precision_recall(
    scores: dict[str, Any], matching: Matching, thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """Add the figures of a model that is deployed with some thresholds to its AP.

    Args:
        scores: the fields of `experiment.results.Scores`, with every class under "per_class".
        matching: the detections that were scored.
        thresholds: by class name.

    Returns:
        A copy of `scores` with the means of precision, recall and F1 over the classes that have
        objects, their "pr_curves", the "confusion" matrix, and more figures for each class.
    """
    names = list(scores["per_class"])
    lowest, per_class, curves = threshold_array(thresholds, names), {}, {}
    for index, name in enumerate(names):
        own = matching.detections.classes == index
        confidence, hit = matching.detections.scores[own], matching.hit[own]
        figures: dict[str, Any] = dict.fromkeys(_RATES) | {"threshold": float(lowest[index])}
        if objects := int((matching.objects.classes == index).sum()):
            figures |= _rates(hit[confidence >= lowest[index]], objects)
            figures |= _best(confidence, hit, objects)
            curves[name] = _curve(hit, objects)
        per_class[name] = scores["per_class"][name] | figures
    means = {key: fmean(per_class[x][key] for x in curves) if curves else None for key in _RATES}
    counts = confusion_matrix(matching.above(lowest), len(names)).tolist()
    confusion = {"classes": names, "counts": counts}
    return scores | means | {"per_class": per_class, "pr_curves": curves, "confusion": confusion}


def confusion_matrix(matching: Matching, num_classes: int) -> np.ndarray:
    """Count the objects by their true class, and by the class that they were detected as.

    Returns:
        (K + 1, K + 1) counts. The last column has the objects that were not detected at all, and
        the last row the false detections that took no object. A class with no labelled object has
        none of those, since its detections may well be right.
    """
    detected, objects = matching.detections.classes, matching.objects.classes
    rows = np.where(matching.hit, matching.found, matching.mistaken())
    counted = (rows != NO_MATCH) | np.isin(detected, objects)
    counts = np.zeros((num_classes + 1, num_classes + 1), int)
    np.add.at(counts, (np.append(objects, num_classes)[rows[counted]], detected[counted]), 1)
    np.add.at(counts[:, -1], objects[~np.isin(np.arange(len(objects)), rows)], 1)
    return counts


def _rates(hit: np.ndarray, objects: int) -> dict[str, Any]:
    """Rate (D,) detections. With none at all the precision is 0, as in scikit-learn."""
    found = int(hit.sum())
    return {
        "precision": 100 * found / max(len(hit), 1),
        "recall": 100 * found / objects,
        "F1": 200 * found / (len(hit) + objects),
        "found": found,
        "false": len(hit) - found,
    }


def _best(scores: np.ndarray, hit: np.ndarray, objects: int) -> dict[str, float | None]:
    """Find the threshold with the best F1, given (D,) detections, best first.

    It lies midway between the last score that is kept and the first that is not, which suits other
    images better than either end.
    """
    if not hit.any():
        return {"best_threshold": None, "best_F1": 0.0}
    following = np.append(scores[1:], min(MEASURING_THRESHOLD, scores[-1] / 2))
    f1 = 200 * hit.cumsum() / (np.arange(1, len(hit) + 1) + objects)
    last = np.where(scores > following, f1, 0).argmax()  # No threshold parts equal scores.
    middle = float(scores[last] + following[last]) / 2
    if following[last] < round(middle, 3) < scores[last]:
        middle = round(middle, 3)
    return {"best_threshold": middle, "best_F1": float(f1[last])}


def _curve(hit: np.ndarray, objects: int) -> list[float]:
    """Return the best precision at each recall of 0, 1, ... 100% or more. Its mean is COCO's AP."""
    found = hit.cumsum()
    envelope = np.maximum.accumulate((found / np.arange(1, len(hit) + 1))[::-1])[::-1]
    sampled = np.append(envelope, 0)[np.searchsorted(found / objects, _RECALLS)]
    return (100 * sampled).round(1).tolist()
