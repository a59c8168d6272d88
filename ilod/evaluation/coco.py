"""COCO's AP, equal to pycocotools', for any subset and order of classes.

COCOeval keeps every image's IoU matrix and walks each in Python ten times, which dense data cannot
afford. So only the IoUs are pycocotools', and its greedy matching is repeated here.

Shapes: T IoU thresholds, D detections and G objects of one class in one image.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from detectron2.data import MetadataCatalog
from pycocotools import mask as run_lengths

from ..data.masks import to_run_lengths
from ..data.readers.dataset import Record
from .ap import ClassMatches, Metric
from .detections import Detections, GroundTruth, Rows, image_rows
from .evaluator import IncrementalEvaluator

__all__ = ["IncrementalCOCOEvaluator", "build_evaluator"]

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100  # Of a class in an image, unless some image has more objects of it.


def build_evaluator(dataset_name: str) -> IncrementalEvaluator:
    """Return the evaluator for a dataset's `ap_rule` metadata: "coco", or by default "voc"."""
    is_coco = MetadataCatalog.get(dataset_name).get("ap_rule") == "coco"
    return (IncrementalCOCOEvaluator if is_coco else IncrementalEvaluator).of(dataset_name)


class IncrementalCOCOEvaluator(IncrementalEvaluator):
    """As its parent, but "AP50", "AP75" and "AP" are COCO's, and there is no all-point AP.

    "AP_old" and "AP_new" stand beside "AP50_old" and "AP50_new". A difficult object is ignored as a
    crowd is.
    """

    _METRICS: ClassVar[dict[str, Metric]] = {
        "AP50": Metric([0], _RECALLS),
        "AP75": Metric([5], _RECALLS),
        "AP": Metric(range(10), _RECALLS),
    }
    _BY_GROUP = "AP50", "AP"

    def _match(
        self, detections: Detections, ground_truth: GroundTruth, by_mask: bool
    ) -> ClassMatches:
        objects = ground_truth.image[ground_truth.ordinary]
        detections = detections[np.lexsort((-detections.scores, detections.image))]
        if np.bincount(objects).max(initial=0) <= _MAX_DETECTIONS:
            rank = np.arange(len(detections)) - np.searchsorted(detections.image, detections.image)
            detections = detections[rank < _MAX_DETECTIONS]
        detections = detections[
            np.lexsort((_image_ids(self.records)[detections.image], -detections.scores))
        ]

        hit, ignored = np.zeros((2, len(_THRESHOLDS), len(detections)), bool)
        for rows, columns in image_rows(detections, ground_truth):
            in_image, record = (
                ground_truth[columns],
                self.records[ground_truth.image[columns.start]],
            )
            regions = (
                _boxes_or_masks(x, record if by_mask else None)
                for x in (detections[rows], in_image)
            )
            iou = run_lengths.iou(*regions, (~in_image.ordinary).astype(np.uint8))
            hit[:, rows] = _greedy(iou[:, in_image.ordinary])
            ignored[:, rows] = iou[:, ~in_image.ordinary].max(1, initial=0) >= _THRESHOLDS[:, None]
        return ClassMatches(hit, ignored & ~hit, detections.image, objects)


def _greedy(iou: np.ndarray) -> np.ndarray:
    """Return (T, D) hits for (D, G) IoUs. Each detection in turn takes the best free object."""
    hit = np.zeros((len(_THRESHOLDS), len(iou)), bool)
    taken = np.zeros((len(_THRESHOLDS), iou.shape[1]), bool)
    rows, columns = np.nonzero(iou >= _THRESHOLDS[0])
    for pair in np.lexsort((-columns, -iou[rows, columns], rows)):
        row, column = rows[pair], columns[pair]
        takes = (iou[row, column] >= _THRESHOLDS) & ~(hit[:, row] | taken[:, column])
        hit[:, row] |= takes
        taken[:, column] |= takes
    return hit


def _boxes_or_masks(rows: Rows, record: Record | None) -> Any:
    """Return XYWH boxes or, given the image's record, masks. A box fills in for no mask."""
    boxes = rows.boxes.astype(np.float64)
    if record is None:
        return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    size, outlines = (record["height"], record["width"]), boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    pairs = zip(rows.masks, outlines.tolist(), strict=True)
    return [mask or to_run_lengths([outline], *size) for mask, outline in pairs]


def _image_ids(records: Sequence[Record]) -> np.ndarray:
    """Return the records' own ids if they are usable, since they order equal scores."""
    ids: list[Any] = [record.get("image_id") for record in records]
    usable = all(type(value) is int for value in ids) and len(set(ids)) == len(ids)
    return np.array(ids) if usable else np.arange(len(ids))
