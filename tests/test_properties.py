"""Seeded searches for inputs that break a rule. NMS and RoIAlign have theirs in kernels/."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ilod import InputError
from ilod.checkpoint.weights import grow_head
from ilod.data import load_dataset
from ilod.data.protocol import Protocol
from ilod.evaluation.ap import Metric, voc_matches
from ilod.evaluation.detections import Detections, GroundTruth

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def voc_xml(boxes, difficult):
    objects = "".join(
        "<object><name>a</name><pose>x</pose><truncated>0</truncated>"
        f"<difficult>{int(flag)}</difficult>"
        f"<bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for (x0, y0, x1, y1), flag in zip(boxes, difficult, strict=True)
    )
    return f"<annotation><size><width>40</width><height>30</height></size>{objects}</annotation>"


COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 40, "height": 30}],
    "categories": [{"id": 3, "name": "a"}],
    "annotations": [
        {
            "id": 1,
            "image_id": 1,
            "category_id": 3,
            "bbox": [4, 5, 20, 10],
            "iscrowd": 0,
            "area": 200,
        }
        | {"segmentation": [[4, 5, 24, 5, 24, 15]], "keypoints": [6, 7, 2]}
    ],
}
DATASETS = {
    "voc": {
        "Annotations/a.xml": voc_xml([(4, 5, 24, 15)], [0]),
        "ImageSets/Main/train.txt": "a\n",
        "JPEGImages/a.png": None,
    },
    "coco": {"annotations.json": json.dumps(COCO), "a.png": None},
    "yolo": {
        "data.yaml": "train: images\nnames: [a, b]\n",
        "labels/a.txt": "1 0.5 0.5 0.2 0.4\n",
        "images/a.png": None,
    },
}
TOKENS = [
    b"",
    b"-1",
    b"1e999",
    b"NaN",
    b"null",
    b"[]",
    b"{}",
    b'"x"',
    b"\0",
    b"\xff",
    b"\n",
    b"9" * 400,
    b"../",
    b"true",
]


@settings(quick, max_examples=250)
@given(data=st.data())
@pytest.mark.parametrize("name", DATASETS)
def test_any_mutation_of_a_valid_file_loads_or_is_refused(name, data):
    Image.new("RGB", (40, 30)).save(image := io.BytesIO(), "PNG")
    files = {
        path: text.encode() if text else image.getvalue() for path, text in DATASETS[name].items()
    }
    victim = data.draw(st.sampled_from(sorted(files)))
    pieces = re.split(rb'([\w.]+|"[^"]*")', files[victim])
    for _ in range(data.draw(st.integers(1, 3))):
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(
            st.sampled_from(TOKENS + pieces)
        )
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        for path, content in (files | {victim: b"".join(pieces)}).items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(content)
        dataset = load_dataset(folder)
        for box in (box for record in dataset.records for box in record["annotations"]):
            assert np.isfinite(box["bbox"]).all()
            assert 0 <= box["category_id"] < len(dataset.class_names)


@quick
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_a_protocols_steps_add_each_class_once_and_never_move_one(increments):
    classes = tuple(f"c{i}" for i in range(sum(increments)))
    steps = list(Protocol(classes, increments))
    assert [len(step.new_classes) for step in steps] == increments
    assert sum((step.new_classes for step in steps), ()) == classes
    assert [step.old_classes for step in steps] == [(), *(step.classes for step in steps[:-1])]


@quick
@given(old=st.integers(1, 9), added=st.integers(0, 9), agnostic=st.booleans())
def test_growing_a_head_keeps_every_old_row(old, added, agnostic):
    def head(classes):
        rows = {
            "box_predictor.cls_score": classes + 1,
            "box_predictor.bbox_pred": 4 if agnostic else 4 * classes,
        }
        rows["mask_head.predictor"] = 1 if agnostic else classes
        return {f"roi_heads.{name}.weight": torch.rand(count, 3) for name, count in rows.items()}

    before, fresh = head(old), head(old + added)
    for key, rows in grow_head(before, fresh).items():
        assert rows.shape == fresh[key].shape
        kept = [*range(old), -1] if "cls_score" in key else list(range(len(before[key])))
        assert torch.equal(rows[kept], before[key])


BOX = st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(5, 9)] * 2)  # So close that IoUs often tie.


@quick
@given(
    objects=st.lists(st.tuples(st.integers(0, 2), BOX, st.booleans()), max_size=8),
    detections=st.lists(st.tuples(st.integers(0, 2), BOX, st.integers(1, 5)), max_size=25),
)
def test_ap_equals_detectron2s_voc_eval(objects, detections):
    def columns(rows):
        image, boxes, last = (np.array([row[i] for row in sorted(rows)]) for i in range(3))
        return image.astype(int), 0 * image, boxes.reshape(-1, 4).astype(np.float32), last

    *boxes, difficult = columns([*objects, (0, (1, 1, 7, 7), False)])
    truth, found = (
        GroundTruth(*boxes, difficult, difficult & False),
        Detections(*columns(detections)),
    )
    with tempfile.TemporaryDirectory() as folder:
        for image in range(3):
            own = truth[truth.image == image]
            Path(folder, f"{image}.xml").write_text(voc_xml(own.boxes.astype(int), own.difficult))
        Path(folder, "ids").write_text("0\n1\n2")
        lines = [
            f"{i} {score} {x0 + 1} {y0 + 1} {x1} {y1}"
            for i, (x0, y0, x1, y1), score in sorted(detections)
        ]
        Path(folder, "a").write_text("\n".join(lines))
        for recalls, eleven_point in (np.arange(0, 1.1, 0.1), True), (None, False):
            for index, threshold in (0, 0.5), (5, 0.75):
                ap = voc_eval(
                    folder + "/{}",
                    folder + "/{}.xml",
                    folder + "/ids",
                    "a",
                    threshold,
                    eleven_point,
                )[2]
                ours = voc_matches(found, truth).average_precision(Metric([index], recalls))
                assert ours == pytest.approx(100 * ap)
