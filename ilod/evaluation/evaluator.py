"""Per-class AP behind Detectron2's evaluator interface."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from .ap import ClassMatches, Metric, voc_matches
from .breakdown import error_breakdown
from .detections import Detections, GroundTruth, Rows, best_overlap
from .evidence import Jackknife

__all__ = ["METRICS", "IncrementalEvaluator"]

METRICS = ("AP50", "AP50_all_point", "AP75", "AP")
_ELEVEN = np.arange(0, 1.1, 0.1)


def _mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else float("nan")


class IncrementalEvaluator(DatasetEvaluator):
    """Computes VOC's AP on any dataset, whose dicts are the ground truth.

    `evaluate` returns percentages. A class with no ground truth is NaN, and stays out of the means.

    - "bbox": the mean over classes of each of METRICS. "AP50" is the 11-point mAP of VOC 2007, and
      "AP" its mean over IoU 0.5 to 0.95. "AP50_old" covers the base classes, "AP50_new" the rest.
    - "class_AP50" and the like: each class's score by its name.
    - "errors_old" and "errors_new": the shares of `error_breakdown`.

    Attributes:
        detections: after `evaluate`, those of all processes.
        evidence: after `evaluate`, the counts and confidence intervals, which Detectron2's hooks
            could not log. Records that share a "group" count as one image in the intervals.
    """

    _METRICS: ClassVar[dict[str, Metric]] = {
        "AP50": Metric([0], _ELEVEN),
        "AP50_all_point": Metric([0], None),
        "AP75": Metric([5], _ELEVEN),
        "AP": Metric(range(10), _ELEVEN),
    }
    _BY_GROUP: ClassVar[tuple[str, ...]] = "AP50", "AP50_all_point"  # Also given for old and new.

    def __init__(self, records: list[dict], class_names: list[str], num_old: int | None) -> None:
        """Take a dataset's dicts, its class names, and the number of base classes, if any."""
        self.records, self.class_names, self.num_old = records, class_names, num_old
        self.ground_truth = GroundTruth.of(records)
        self._index = {_key(record): index for index, record in enumerate(records)}
        self.reset()

    @classmethod
    def of(cls, dataset_name: str) -> Self:
        """Build the evaluator of a registered dataset."""
        metadata, records = MetadataCatalog.get(dataset_name), DatasetCatalog.get(dataset_name)
        return cls(records, metadata.thing_classes, metadata.get("num_base_classes"))

    def reset(self) -> None:
        """Forget the detections so far."""
        self._parts: list[Detections] = []
        self._unproposed = np.zeros(len(self.ground_truth), dtype=bool)

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        """Keep a batch's "instances", and note the objects that its "proposal_boxes" miss."""
        for item, output in zip(inputs, outputs, strict=True):
            image = self._index[_key(item)]
            self._parts.append(Detections.of(image, output["instances"]))
            if (boxes := output.get("proposal_boxes")) is not None:
                own = slice(*np.searchsorted(self.ground_truth.image, [image, image + 1]))
                proposals = Rows(np.full(len(boxes), image), np.zeros(len(boxes)), boxes.numpy())
                self._unproposed[own] = best_overlap(self.ground_truth[own], proposals)[0] <= 0.5

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        """Score the detections of all processes. Only the main process gets a result."""
        detections, unproposed = comm.gather(self._parts), comm.gather(self._unproposed)
        if not comm.is_main_process():
            return None
        self.detections = Detections.join(chain.from_iterable(detections))

        groups = [record.get("group", -index - 1) for index, record in enumerate(self.records)]
        jackknife = Jackknife(self._by_class(self.ground_truth), self._METRICS, np.array(groups))
        classes = range(len(self.class_names))
        num_old = len(classes) if self.num_old is None else self.num_old
        means = {metric: _mean(ap) for metric, ap in jackknife.ap.items()}
        self.evidence = {"all": jackknife.of(classes)}
        if self.num_old is not None:
            for group, chosen in ("old", classes[:num_old]), ("new", classes[num_old:]):
                means |= {f"{x}_{group}": _mean(jackknife.ap[x][chosen]) for x in self._BY_GROUP}
                self.evidence[group] = jackknife.of(chosen)
        self.evidence["per_class"] = {x: jackknife.of([i]) for i, x in enumerate(self.class_names)}

        results = {"bbox": means | self._mask_means()}
        for metric, ap in jackknife.ap.items():
            results[f"class_{metric}"] = dict(zip(self.class_names, ap.tolist(), strict=True))
        errors = error_breakdown(self.detections, self.ground_truth, np.any(unproposed, 0), num_old)
        return results | {f"errors_{group}": shares for group, shares in errors.items()}

    def _match(
        self, detections: Detections, ground_truth: GroundTruth, by_mask: bool
    ) -> ClassMatches:
        return voc_matches(detections, ground_truth, by_mask)

    def _by_class(self, objects: GroundTruth, by_mask: bool = False) -> list[ClassMatches]:
        detections = self.detections
        return [
            self._match(detections[detections.classes == i], objects[objects.classes == i], by_mask)
            for i in range(len(self.class_names))
        ]

    def _mask_means(self) -> dict[str, float]:
        """Return the mask mAP over the classes that have masks, if the model predicts any."""
        if not any(self.detections.masks):
            return {}
        ground_truth = GroundTruth.of(self.records, masks=True)
        ground_truth.difficult |= ~ground_truth.masks.astype(bool) & ~ground_truth.crowd
        matches = self._by_class(ground_truth, by_mask=True)
        return {
            f"mask_{name}": _mean(own.average_precision(self._METRICS[name]) for own in matches)
            for name in ("AP50", "AP")
        }


def _key(record: dict) -> Any:
    return record["image_id"] if "image_id" in record else Path(record["file_name"])
