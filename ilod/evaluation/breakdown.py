"""Why AP is lost, for the old classes and for the new ones."""

import numpy as np

from .ap import first_claims
from .detections import Detections, GroundTruth, best_overlap
from .retention import CONFIDENT

__all__ = ["error_breakdown"]

_TOUCHING = 0.1  # A false detection that overlaps no object by this much is on background.


def error_breakdown(
    detections: Detections, ground_truth: GroundTruth, unproposed: np.ndarray, num_old: int
) -> dict[str, dict[str, float]]:
    """Count the misses and the false detections by their cause.

    A class with n objects is scored on its n best detections, as by Hoiem et al. (2012), so that
    no score threshold is needed. An object is "found"; or has a "wrong_class", if such a detection
    or a confident one gives it another class; or is "missed_by_rpn" if `unproposed`, or else
    "missed_by_head". A false detection is "badly_placed" on an object of its own class (or repeats
    one), "confused_with_old" or "confused_with_new" on another object, or "on_background".

    Args:
        detections: those in a whole dataset.
        ground_truth: the G objects of that dataset.
        unproposed: (G,) true for the objects that no proposal covers.
        num_old: the number of old classes.

    Returns:
        For the "old" and the "new" classes, if they have objects, each count per 100 objects.
    """
    detections = detections[np.lexsort((-detections.scores, detections.classes))]
    iou, nearest = best_overlap(detections, ground_truth, same_class=True)
    counted = ~np.append(~ground_truth.ordinary, False)[nearest] | (iou <= 0.5)
    detections, iou = detections[counted], iou[counted]
    size = max(detections.classes.max(initial=0), ground_truth.classes.max(initial=0)) + 1
    counts = np.bincount(ground_truth.classes[ground_truth.ordinary], minlength=size)
    rank = np.arange(len(detections)) - np.searchsorted(detections.classes, detections.classes)
    is_best = rank < counts[detections.classes]
    # A class that is not labelled here has no best detections, but can still take an object.
    rivals = detections[(is_best | (detections.scores >= CONFIDENT)) & (iou <= 0.5)]
    detections = detections[is_best]
    if not ground_truth.ordinary.any():
        return {}

    own_iou, nearest = best_overlap(detections, ground_truth, same_class=True)
    hit = first_claims(own_iou > 0.5, nearest)
    is_detected = np.isin(np.arange(len(ground_truth)), nearest[hit])
    overlap, nearest = best_overlap(detections, ground_truth)
    misplaced = ~hit & (own_iou >= _TOUCHING) & ((own_iou > 0.5) | (own_iou >= overlap))
    confused = ~hit & ~misplaced & (overlap >= _TOUCHING)
    on_old = ground_truth.classes[nearest] < num_old
    rivals = rivals[np.argsort(rivals.image, kind="stable")]
    is_mistaken = ~is_detected & (best_overlap(ground_truth, rivals)[0] > 0.5)
    is_missed = ~is_detected & ~is_mistaken
    of_objects = {
        "found": is_detected,
        "wrong_class": is_mistaken,
        "missed_by_rpn": is_missed & unproposed,
        "missed_by_head": is_missed & ~unproposed,
    }
    of_detections = {
        "badly_placed": misplaced,
        "confused_with_old": confused & on_old,
        "confused_with_new": confused & ~on_old,
        "on_background": ~(hit | misplaced | confused),
    }

    groups = {}
    for group, is_old in ("old", True), ("new", False):
        objects = ground_truth.ordinary & ((ground_truth.classes < num_old) == is_old)
        in_group = (detections.classes < num_old) == is_old
        tallies = {kind: rows[objects].sum() for kind, rows in of_objects.items()}
        tallies |= {kind: rows[in_group].sum() for kind, rows in of_detections.items()}
        if objects.any():
            groups[group] = {kind: float(100 * n / objects.sum()) for kind, n in tallies.items()}
    return groups
