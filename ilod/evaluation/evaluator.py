"""Per-class AP behind Detectron2's evaluator interface."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from .ap import average_precision
from .breakdown import error_breakdown
from .rows import Found, Rows, Truth, best_overlap

__all__ = ["METRICS", "IncrementalEvaluator", "mean"]

METRICS = ("AP50", "AP50_all_point", "AP75", "AP")


def mean(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN, and NaN if there are none."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else float("nan")


class IncrementalEvaluator(DatasetEvaluator):
    """VOC-style AP on any registered data set, whose dicts are the ground truth.

    `evaluate` returns percentages. "bbox" has the means over classes of METRICS; "AP50" is the
    11-point mAP of VOC 2007, and "AP" its mean over IoU 0.5 to 0.95. If the metadata has
    `num_base_classes`, "AP50_old" covers those and "AP50_new" the rest. "class_AP50" and the like
    are by class name. A class with no ground truth is NaN, and stays out of the means.
    "errors_old" and "errors_new" are those of `error_breakdown`.
    """

    def __init__(self, dataset_name: str) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        self.class_names = metadata.thing_classes
        self.num_old = metadata.get("num_base_classes")
        self.records = DatasetCatalog.get(dataset_name)
        self.truth = Truth.of(self.records)
        self._index = {_key(record): index for index, record in enumerate(self.records)}
        self.reset()

    def reset(self) -> None:
        self._found: list[Found] = []
        self._unproposed = np.zeros(len(self.truth), dtype=bool)

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            image = self._index[_key(item)]
            self._found.append(Found.of(image, output["instances"]))
            if (boxes := output.get("proposal_boxes")) is not None:
                own = slice(*np.searchsorted(self.truth.image, [image, image + 1]))
                proposals = Rows(np.full(len(boxes), image), np.zeros(len(boxes)), boxes.numpy())
                self._unproposed[own] = best_overlap(self.truth[own], proposals)[0] <= 0.5

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        found, unproposed = comm.gather(self._found), comm.gather(self._unproposed)
        if not comm.is_main_process():
            return None
        self.found = Found.join(chain.from_iterable(found))

        by_metric: dict[str, dict[str, float]] = {metric: {} for metric in METRICS}
        for index, name in enumerate(self.class_names):
            eleven_point, all_point = average_precision(
                self.found[self.found.classes == index], self.truth[self.truth.classes == index]
            )
            values = eleven_point[0], all_point[0], eleven_point[5], eleven_point.mean()
            for metric, value in zip(METRICS, values, strict=True):
                by_metric[metric][name] = float(value)
        means = {metric: mean(by_class.values()) for metric, by_class in by_metric.items()}
        if self.num_old is not None:
            for metric in METRICS[:2]:
                ap = list(by_metric[metric].values())
                means[f"{metric}_old"] = mean(ap[: self.num_old])
                means[f"{metric}_new"] = mean(ap[self.num_old :])
        means |= self._mask_means()
        old = len(self.class_names) if self.num_old is None else self.num_old
        errors = error_breakdown(self.found, self.truth, np.any(unproposed, 0), old)
        return (
            {"bbox": means}
            | {f"class_{metric}": by_class for metric, by_class in by_metric.items()}
            | {f"errors_{group}": shares for group, shares in errors.items()}
        )

    def _mask_means(self) -> dict[str, float]:
        """If the model gives masks, their AP over the classes whose objects have some."""
        if not any(self.found.masks):
            return {}
        truth, found = Truth.of(self.records, masks=True), self.found
        truth.difficult |= ~truth.masks.astype(bool) & ~truth.crowd
        by_class = [
            average_precision(found[found.classes == i], truth[truth.classes == i], by_mask=True)[0]
            for i in range(len(self.class_names))
        ]
        return {
            "mask_AP50": mean(x[0] for x in by_class),
            "mask_AP": mean(x.mean() for x in by_class),
        }


def _key(record: dict) -> Any:
    return record["image_id"] if "image_id" in record else Path(record["file_name"])
