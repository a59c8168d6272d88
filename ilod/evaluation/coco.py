"""COCO's AP, through Detectron2's COCOEvaluator, for any subset and order of classes."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances

from ..data.readers.dataset import Record
from .evaluator import IncrementalEvaluator, mean
from .rows import Found, Truth

__all__ = ["IncrementalCOCOEvaluator", "build_evaluator", "coco_ap"]

_THRESHOLDS = {"AP50": slice(0, 1), "AP75": slice(5, 6), "AP": slice(None)}  # Of IoU 0.5:0.05:0.95.


def build_evaluator(dataset_name: str) -> IncrementalEvaluator:
    """The evaluator for the `ap_rule` in a data set's metadata: "coco", or by default "voc"."""
    is_coco = MetadataCatalog.get(dataset_name).get("ap_rule") == "coco"
    return (IncrementalCOCOEvaluator if is_coco else IncrementalEvaluator)(dataset_name)


class IncrementalCOCOEvaluator(IncrementalEvaluator):
    """As its parent, but "AP50", "AP75" and "AP" are COCO's, and there is no all-point AP.

    "AP_old" and "AP_new" stand beside "AP50_old" and "AP50_new".
    """

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        if (results := super().evaluate()) is None:
            return None
        del results["class_AP50_all_point"]
        means = results["bbox"] = {k: x for k, x in results["bbox"].items() if "all_point" not in k}
        for metric, ap in coco_ap(self.found, self.records, len(self.class_names)).items():
            results[f"class_{metric}"] = dict(zip(self.class_names, ap, strict=True))
            means[metric] = mean(ap)
            if self.num_old is not None and metric != "AP75":
                means[f"{metric}_old"] = mean(ap[: self.num_old])
                means[f"{metric}_new"] = mean(ap[self.num_old :])
        return results

    def _mask_means(self) -> dict[str, float]:
        if not any(self.found.masks):
            return {}
        ap = coco_ap(self.found, self.records, len(self.class_names), by_mask=True)
        return {f"mask_{metric}": mean(ap[metric]) for metric in ("AP50", "AP")}


def coco_ap(
    found: Found, records: Sequence[Record], num_classes: int, by_mask: bool = False
) -> dict[str, list[float]]:
    """Each class's "AP50", "AP75" and "AP" in percent; NaN if it has no object to find.

    The ground truth is written anew, with these pictures and classes alone and with class indices
    as category ids. Given the original file, COCOEvaluator would average over absent classes, and
    label one class's AP with another's name. `by_mask` ignores the objects that have no mask.
    """
    truth, ids = Truth.of(records, masks=by_mask), _image_ids(records)
    if by_mask:
        truth.crowd |= ~truth.masks.astype(bool)
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        file = Path(folder, "truth.json")
        file.write_text(
            json.dumps(_document(truth, records, ids, num_classes), default=bytes.decode)
        )
        MetadataCatalog.get(folder).set(json_file=str(file))
        evaluator = _Evaluator(
            folder, ("segm" if by_mask else "bbox",), distributed=False, use_fast_impl=False
        )
        MetadataCatalog.remove(folder)
        evaluator.reset()
        starts = np.searchsorted(found.image, np.arange(len(records) + 1))
        for image_id, start, end in zip(ids, starts, starts[1:], strict=False):
            evaluator.add(image_id, found[start:end])
        evaluator.evaluate()
    present = np.isin(np.arange(num_classes), truth.classes[truth.ordinary])
    precision = evaluator.precision if len(found) else np.zeros((10, 1, num_classes))
    return {
        metric: np.where(present, 100 * precision[rows].mean((0, 1)), np.nan).tolist()
        for metric, rows in _THRESHOLDS.items()
    }


class _Evaluator(COCOEvaluator):
    """Keeps the precisions, since Detectron2 gives no AP50 by class."""

    precision: np.ndarray  # (IoU thresholds, recalls, classes), over all sizes and 100 detections.

    def add(self, image_id: int, found: Found) -> None:
        """As `process`, but the masks stay encoded."""
        self.process([{"image_id": image_id}], [{"instances": _instances(found)}])
        for entry, mask in zip(self._predictions[-1]["instances"], found.masks, strict=True):
            entry.update({"segmentation": mask} if mask else {})

    def _derive_coco_results(self, coco_eval: Any, *args: Any, **kwargs: Any) -> dict:
        if coco_eval is not None:
            self.precision = coco_eval.eval["precision"][..., 0, -1]
        return {}


def _image_ids(records: Sequence[Record]) -> list[int]:
    """The records' own where they will do, since they decide the order of equal scores."""
    ids: list[Any] = [record.get("image_id") for record in records]
    usable = all(type(value) is int for value in ids) and len(set(ids)) == len(ids)
    return ids if usable else list(range(len(ids)))


def _document(
    truth: Truth, records: Sequence[Record], ids: list[int], num_classes: int
) -> dict[str, Any]:
    boxes = np.hstack([truth.boxes[:, :2], truth.boxes[:, 2:] - truth.boxes[:, :2]]).tolist()
    annotations = [
        {
            "id": row + 1,  # pycocotools takes a match with id 0 for no match.
            "image_id": ids[truth.image[row]],
            "category_id": int(truth.classes[row]),
            "bbox": box,
            "segmentation": truth.masks[row]
            or [truth.boxes[row, [0, 1, 2, 1, 2, 3, 0, 3]].tolist()],
            "area": box[2] * box[3],
            "iscrowd": int(truth.difficult[row] or truth.crowd[row]),
        }
        for row, box in enumerate(boxes)
    ]
    return {
        "info": {},
        "images": [
            {"id": image_id, "height": x.get("height"), "width": x.get("width")}
            for image_id, x in zip(ids, records, strict=True)
        ],
        "categories": [{"id": index} for index in range(num_classes)],
        "annotations": annotations,
    }


def _instances(found: Found) -> Instances:
    boxes, scores, classes = map(torch.from_numpy, (found.boxes, found.scores, found.classes))
    return Instances((0, 0), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
