"""Per-class AP behind Detectron2's evaluator interface."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.loaders import xyxy
from ..data.readers.dataset import Record
from .ap import Found, Truth, average_precision

__all__ = ["METRICS", "IncrementalEvaluator", "mean", "truth_of"]

METRICS = ("AP50", "AP50_all_point", "AP75", "AP")


def mean(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN, and NaN if there are none."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else float("nan")


def truth_of(records: Sequence[Record]) -> Truth:
    boxes = [box for record in records for box in record.get("annotations", ())]
    counts = [len(record.get("annotations", ())) for record in records]
    difficult, crowd = (
        np.array([box.get(flag, 0) for box in boxes], dtype=bool)
        for flag in ("difficult", "iscrowd")
    )
    classes = np.array([box["category_id"] for box in boxes], dtype=np.int64)
    image = np.repeat(np.arange(len(records)), counts)
    return Truth(image, classes, xyxy(boxes), difficult, crowd & ~difficult)


class IncrementalEvaluator(DatasetEvaluator):
    """VOC-style AP on any registered data set, whose dicts are the ground truth.

    `evaluate` returns percentages. "bbox" has the means over classes of METRICS; "AP50" is the
    11-point mAP of VOC 2007, and "AP" its mean over IoU 0.5 to 0.95. If the metadata has
    `num_base_classes`, "AP50_old" covers those and "AP50_new" the rest. "class_AP50" and the like
    are by class name. A class with no ground truth is NaN, and stays out of the means.
    """

    def __init__(self, dataset_name: str) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        self.class_names = metadata.thing_classes
        self.num_old = metadata.get("num_base_classes")
        self.records = DatasetCatalog.get(dataset_name)
        self.truth = truth_of(self.records)
        self._index = {_key(record): index for index, record in enumerate(self.records)}
        self.reset()

    def reset(self) -> None:
        self._pictures: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = []

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            found = output["instances"].to("cpu")
            columns = found.pred_classes, found.pred_boxes.tensor.float(), found.scores.double()
            # Copies: thousands of small tensors would each pin the block that they were cut from.
            self._pictures.append((self._index[_key(item)], *(x.numpy().copy() for x in columns)))

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        pictures = sorted(chain.from_iterable(comm.gather(self._pictures)), key=lambda x: x[0])
        if not comm.is_main_process():
            return None
        nothing = 0, np.zeros(0, np.int64), np.zeros((0, 4), np.float32), np.zeros(0)
        indices, *columns = zip(nothing, *pictures, strict=True)
        image = np.repeat(indices, [len(classes) for classes in columns[0]])
        self.found = Found(image, *map(np.concatenate, columns))

        by_metric: dict[str, dict[str, float]] = {metric: {} for metric in METRICS}
        for index, name in enumerate(self.class_names):
            found, truth = (rows[rows.classes == index] for rows in (self.found, self.truth))
            eleven_point, all_point = average_precision(found, truth)  # type: ignore[arg-type]
            values = eleven_point[0], all_point[0], eleven_point[5], eleven_point.mean()
            for metric, value in zip(METRICS, values, strict=True):
                by_metric[metric][name] = float(value)
        means = {metric: mean(by_class.values()) for metric, by_class in by_metric.items()}
        if self.num_old is not None:
            for metric in METRICS[:2]:
                ap = list(by_metric[metric].values())
                means[f"{metric}_old"] = mean(ap[: self.num_old])
                means[f"{metric}_new"] = mean(ap[self.num_old :])
        return {"bbox": means} | {f"class_{key}": value for key, value in by_metric.items()}


def _key(record: dict) -> Any:
    return record["image_id"] if "image_id" in record else Path(record["file_name"])
