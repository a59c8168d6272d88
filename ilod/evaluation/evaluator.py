"""Per-class AP behind Detectron2's evaluator interface."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from .ap import Matches, Metric, voc_matches
from .breakdown import error_breakdown
from .detections import Detections, GroundTruth, Rows, best_overlap
from .evidence import Evidence

__all__ = ["METRICS", "IncrementalEvaluator", "mean"]

METRICS = ("AP50", "AP50_all_point", "AP75", "AP")
_ELEVEN = np.arange(0, 1.1, 0.1)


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

    What the figures rest on is left in `evidence`, since Detectron2's hooks take numbers only.
    Records that share a "group" count as one image there.
    """

    _METRICS: ClassVar[dict[str, Metric]] = {
        "AP50": Metric([0], _ELEVEN),
        "AP50_all_point": Metric([0], None),
        "AP75": Metric([5], _ELEVEN),
        "AP": Metric(range(10), _ELEVEN),
    }
    _BY_AGE: ClassVar[tuple[str, ...]] = "AP50", "AP50_all_point"  # Also for old and new classes.

    def __init__(self, dataset_name: str) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        self.class_names = metadata.thing_classes
        self.num_old = metadata.get("num_base_classes")
        self.records = DatasetCatalog.get(dataset_name)
        self.truth = GroundTruth.of(self.records)
        self._index = {_key(record): index for index, record in enumerate(self.records)}
        self.reset()

    def reset(self) -> None:
        self._found: list[Detections] = []
        self._unproposed = np.zeros(len(self.truth), dtype=bool)

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            image = self._index[_key(item)]
            self._found.append(Detections.of(image, output["instances"]))
            if (boxes := output.get("proposal_boxes")) is not None:
                own = slice(*np.searchsorted(self.truth.image, [image, image + 1]))
                proposals = Rows(np.full(len(boxes), image), np.zeros(len(boxes)), boxes.numpy())
                self._unproposed[own] = best_overlap(self.truth[own], proposals)[0] <= 0.5

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        found, unproposed = comm.gather(self._found), comm.gather(self._unproposed)
        if not comm.is_main_process():
            return None
        self.found = Detections.join(chain.from_iterable(found))

        groups = [record.get("group", -index - 1) for index, record in enumerate(self.records)]
        evidence = Evidence(self._by_class(self.truth), self._METRICS, np.array(groups))
        every = range(len(self.class_names))
        old = len(every) if self.num_old is None else self.num_old
        ages = {} if self.num_old is None else {"old": every[:old], "new": every[old:]}
        means = {metric: mean(ap) for metric, ap in evidence.ap.items()}
        for metric in self._BY_AGE:
            means |= {f"{metric}_{age}": mean(evidence.ap[metric][x]) for age, x in ages.items()}
        self.evidence = {age: evidence.of(own) for age, own in ({"all": every} | ages).items()}
        self.evidence["per_class"] = {x: evidence.of([i]) for i, x in enumerate(self.class_names)}

        errors = error_breakdown(self.found, self.truth, np.any(unproposed, 0), old)
        return (
            {"bbox": means | self._mask_means()}
            | {
                f"class_{metric}": dict(zip(self.class_names, ap.tolist(), strict=True))
                for metric, ap in evidence.ap.items()
            }
            | {f"errors_{group}": shares for group, shares in errors.items()}
        )

    def _match(self, found: Detections, truth: GroundTruth, by_mask: bool) -> Matches:
        return voc_matches(found, truth, by_mask)

    def _by_class(self, truth: GroundTruth, by_mask: bool = False) -> list[Matches]:
        return [
            self._match(self.found[self.found.classes == i], truth[truth.classes == i], by_mask)
            for i in range(len(self.class_names))
        ]

    def _mask_means(self) -> dict[str, float]:
        """If the model gives masks, their AP over the classes whose objects have some."""
        if not any(self.found.masks):
            return {}
        truth = GroundTruth.of(self.records, masks=True)
        truth.difficult |= ~truth.masks.astype(bool) & ~truth.crowd
        matches = self._by_class(truth, by_mask=True)
        return {
            f"mask_{name}": mean(own.average_precision(self._METRICS[name]) for own in matches)
            for name in ("AP50", "AP")
        }


def _key(record: dict) -> Any:
    return record["image_id"] if "image_id" in record else Path(record["file_name"])
