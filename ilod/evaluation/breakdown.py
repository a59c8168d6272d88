"""Why AP is lost, for the old classes and for the new ones."""

import numpy as np

from .ap import first_claims
from .detections import Detections, GroundTruth, best_overlap

__all__ = ["error_breakdown"]

_TOUCHING = 0.1  # A false detection that overlaps no object by this much is on background.


def error_breakdown(
    found: Detections, truth: GroundTruth, unproposed: np.ndarray, num_old: int
) -> dict[str, dict[str, float]]:
    """Percentages of the objects of the "old" and of the "new" classes, where there are any.

    A class with n objects is judged on its n best detections, as by Hoiem et al. (2012), so that
    no score threshold is needed. An object is "found", "missed_by_rpn" if `unproposed`, or else
    "missed_by_head". A false detection is "badly_placed" on an object of its own class (or repeats
    one), "confused_with_old" or "confused_with_new" on another object, or "on_background".
    """
    found = found[np.lexsort((-found.scores, found.classes))]
    iou, nearest = best_overlap(found, truth, same_class=True)
    found = found[~np.append(~truth.ordinary, False)[nearest] | (iou <= 0.5)]
    size = max(found.classes.max(initial=0), truth.classes.max(initial=0)) + 1
    counts = np.bincount(truth.classes[truth.ordinary], minlength=size)
    rank = np.arange(len(found)) - np.searchsorted(found.classes, found.classes)
    found = found[rank < counts[found.classes]]
    if not truth.ordinary.any():
        return {}

    own, nearest = best_overlap(found, truth, same_class=True)
    hit = first_claims(own > 0.5, nearest)
    is_found = np.isin(np.arange(len(truth)), nearest[hit])
    overlap, nearest = best_overlap(found, truth)
    misplaced = ~hit & (own >= _TOUCHING) & ((own > 0.5) | (own >= overlap))
    confused = ~hit & ~misplaced & (overlap >= _TOUCHING)
    on_old = truth.classes[nearest] < num_old
    of_objects = {
        "found": is_found,
        "missed_by_rpn": ~is_found & unproposed,
        "missed_by_head": ~is_found & ~unproposed,
    }
    of_detections = {
        "badly_placed": misplaced,
        "confused_with_old": confused & on_old,
        "confused_with_new": confused & ~on_old,
        "on_background": ~(hit | misplaced | confused),
    }

    groups = {}
    for group, is_old in ("old", True), ("new", False):
        objects = truth.ordinary & ((truth.classes < num_old) == is_old)
        detections = (found.classes < num_old) == is_old
        tallies = {kind: rows[objects].sum() for kind, rows in of_objects.items()}
        tallies |= {kind: rows[detections].sum() for kind, rows in of_detections.items()}
        if objects.any():
            groups[group] = {kind: float(100 * n / objects.sum()) for kind, n in tallies.items()}
    return groups
