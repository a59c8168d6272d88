import tracemalloc

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.scoring import dense_scenes, score
from ilod.evaluation.ap import ClassMatches, Metric
from ilod.evaluation.detections import best_overlap
from ilod.evaluation.evidence import Jackknife

AREA = {"AP50": Metric([0], None)}


def evidence(detections, groups=None):
    """One object an image, of which some are `detections`, with no false detection."""
    images, hits = np.arange(len(detections)), np.ones((1, np.sum(detections)), bool)
    matches = ClassMatches(hits, ~hits, images[detections], images)
    return Jackknife([matches], AREA, images if groups is None else groups).of([0])


def test_a_perfect_score_from_few_objects_is_uncertain():
    assert evidence(np.ones(1, bool))["intervals"]["AP50"] == [0, 100]
    assert evidence(np.ones(10, bool)) == {  # Wilson's interval for 10 of 10.
        "objects": 10,
        "images": 10,
        "intervals": {"AP50": pytest.approx([72.25, 100], abs=0.01)},
    }


def test_the_frames_of_a_clip_count_once():
    detections, clips = np.repeat([True, True, False, False], 50), np.repeat(range(4), 50)
    assert evidence(detections)["intervals"]["AP50"] == pytest.approx([43.1, 56.9], abs=0.1)
    assert evidence(detections, clips)["intervals"]["AP50"] == [0, 100]


def test_the_interval_covers_the_true_ap():
    random = np.random.default_rng(0)
    bounds = [evidence(random.random(30) < 0.46)["intervals"]["AP50"] for _ in range(200)]
    assert np.mean([low <= 46 <= high for low, high in bounds]) >= 0.93
    assert np.mean(np.diff(bounds)) < 45


def test_dense_ap_is_that_of_pycocotools_without_its_cap():
    records, detections = dense_scenes(2, objects=240)

    def entry(image, box, category, **more):
        size = box[2] - box[0], box[3] - box[1]
        return {"image_id": image, "bbox": [*box[:2], *size], "category_id": category} | more

    boxes = [
        (x["image_id"], y["bbox"], y["category_id"]) for x in records for y in x["annotations"]
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": 0}, {"id": 1}],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [entry(*x, id=i, area=1, iscrowd=0) for i, x in enumerate(boxes, 1)],
    }
    ground_truth.createIndex()
    columns = (
        x.tolist()
        for x in (detections.image, detections.boxes, detections.classes, detections.scores)
    )
    listed = [entry(*x[:3], score=x[3]) for x in zip(*columns, strict=True)]
    reference = COCOeval(ground_truth, ground_truth.loadRes(listed), "bbox")
    reference.params.maxDets, reference.params.areaRng = [1000], [[0, 1e10]]
    reference.evaluate(), reference.accumulate()
    precision, ours = 100 * reference.eval["precision"], score(records, detections, "coco")
    assert [ours["AP"], ours["AP50"]] == pytest.approx([precision.mean(), precision[0].mean()])
    assert ours["AP50"] > 90


def test_overlaps_take_memory_for_one_image_at_a_time():
    _, detections = dense_scenes(40)
    tracemalloc.start()
    assert best_overlap(detections, detections)[0].min() > 0.9
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(detections) ** 2 / 40 / 2  # Half of one number for every pair.
