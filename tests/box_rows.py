"""Detections and ground truth in one image, written as short tuples."""

import numpy as np

from ilod.evaluation.detections import Detections


def rows(kind, *entries):
    """Entries are a class, the left edge of a box, and a score."""
    classes, left, scores = np.array(entries).reshape(-1, 3).T
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], 1)
    last = [scores] if kind is Detections else [scores < 0] * 2
    return kind(np.zeros(len(left), int), classes.astype(int), boxes, *last)
