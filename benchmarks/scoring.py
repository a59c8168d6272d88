#!/usr/bin/env python
"""Show that scoring dense data takes memory for its boxes, and none for their pairs.

Each image has 290 objects and 435 detections. It prints the peak of what each measure allocates.
"""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances

from ilod.data.catalog import register
from ilod.data.readers.dataset import Record
from ilod.evaluation.breakdown import error_breakdown
from ilod.evaluation.coco import build_evaluator
from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.recall import proposal_recall
from ilod.evaluation.retention import Comparison


def dense_scenes(images: int, objects: int = 290) -> tuple[list[Record], Detections]:
    """Make records of two classes on a grid, and detections that find each object and then some."""
    random, records, detections = np.random.default_rng(0), [], []
    classes, rows = np.arange(objects) % 2, np.arange(objects * 3 // 2) % objects
    for image in range(images):
        corners = 40 * np.stack(np.divmod(np.arange(objects), 20), 1) + random.random((objects, 2))
        boxes = np.hstack([corners, corners + 30])
        annotations = [
            {"bbox": box, "category_id": index, "iscrowd": 0, "difficult": 0}
            for box, index in zip(boxes.tolist(), classes.tolist(), strict=True)
        ]
        records.append({"file_name": f"{image}.jpg", "image_id": image, "annotations": annotations})
        noisy = (boxes[rows] + random.normal(0, 2, (len(rows), 4))).astype(np.float32)
        scores = np.sort(random.random(len(rows)))[::-1]
        detections.append(Detections(np.full(len(rows), image), classes[rows], noisy, scores))
    return records, Detections.join(detections)


def score(records: list[Record], detections: Detections, rule: str) -> dict[str, float]:
    """Run the evaluator of an AP rule, with its intervals and error breakdown, for its means."""
    register("dense", records.copy, ["a", "b"], num_base_classes=1, ap_rule=rule)
    evaluator = build_evaluator("dense")
    for image, record in enumerate(records):
        own = detections[detections.image == image]
        boxes, scores, classes = map(torch.from_numpy, (own.boxes, own.scores, own.classes))
        instances = Instances((0, 0), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        evaluator.process([record], [{"instances": instances, "proposal_boxes": boxes}])
    return (evaluator.evaluate() or {})["bbox"]


def measure(work: Callable[[], Any]) -> str:
    """Time some work, and then find its peak memory in a second run."""
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.0f} MB, {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[100, 400])
    for images in parser.parse_args().images:
        records, detections = dense_scenes(images)
        register("dense", records.copy, ["a", "b"])
        standard = DatasetCatalog.get("dense")
        ground_truth, proposals = GroundTruth.of(standard), np.split(detections.boxes, images)
        measures: dict[str, Callable[[], Any]] = {
            "AP, COCO's rule": partial(score, records, detections, "coco"),
            "AP, VOC's rule": partial(score, records, detections, "voc"),
            "error breakdown": partial(
                error_breakdown, detections, ground_truth, ground_truth.crowd, 1
            ),
            "recall": partial(proposal_recall, standard, proposals),
            "retention": partial(Comparison.of, detections, detections, ground_truth),
        }
        for name, work in measures.items():
            print(f"{images} images, {name}: {measure(work)}", flush=True)


if __name__ == "__main__":
    main()
