import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle_tools

from ilod.data import load_dataset

TRIANGLE = [2, 2, 8, 2, 8, 6]


def read(folder, **fields):
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 2, 6, 4], **fields}
    image = {"id": 1, "file_name": "a.png", "width": 10, "height": 8}
    document = {"images": [image], "categories": [{"id": 1, "name": "a"}], "annotations": [box]}
    (folder / "a.json").write_text(json.dumps(document))
    dataset = load_dataset(folder / "a.json", require_images=False)
    [annotation] = dataset.records[0]["annotations"]
    return annotation, [problem.kind for problem in dataset.problems]


@pytest.mark.parametrize("given", [[TRIANGLE], TRIANGLE, [[1, 1, 2, 2], TRIANGLE]])
def test_polygons(tmp_path, given):
    assert read(tmp_path, segmentation=given)[0]["segmentation"] == [TRIANGLE]


def test_runs_are_compressed(tmp_path):
    rle = read(tmp_path, segmentation={"size": [8, 10], "counts": [18, 4, 58]})[0]["segmentation"]
    assert np.argwhere(rle_tools.decode(rle)).tolist() == [[2, 2], [3, 2], [4, 2], [5, 2]]
    assert read(tmp_path, segmentation=rle)[0]["segmentation"] == rle


@pytest.mark.parametrize(
    "given, reported",
    [
        ([], False),
        ([[]], False),
        ([[1, 1, 2, 2]], True),
        ([[1, 1, 2, 2, 3, 3]], True),
        ([[2, 2, 8, 2, 8, None]], True),
        ({"size": [8, 10], "counts": [80]}, True),
        ({"size": [8, 10], "counts": [5, 500]}, True),
        ({"size": [10, 8], "counts": [18, 4, 58]}, True),
    ],
)
def test_an_unusable_mask_leaves_its_box(tmp_path, given, reported):
    annotation, problems = read(tmp_path, segmentation=given)
    assert annotation["bbox"] == [2, 2, 8, 6] and "segmentation" not in annotation
    assert problems == ["mask skipped"] * reported


def test_coco_keypoints_lie_at_pixel_centres(tmp_path):
    assert read(tmp_path, keypoints=[3, 4, 2])[0]["keypoints"] == [3.5, 4.5, 2]
    assert read(tmp_path, keypoints=[3, 4])[1] == ["keypoints skipped"]


@pytest.mark.parametrize(
    "shape, row, key, expected",
    [
        ("", "0.2 0.25 0.8 0.25 0.8 0.75", "segmentation", [TRIANGLE]),
        ("kpt_shape: [1, 3]", "0.5 0.5 0.6 0.5 0.3 0.5 1", "keypoints", [3, 4, 1]),
        ("kpt_shape: [2, 2]", "0.5 0.5 0.6 0.5 0.3 0.5 0 0", "keypoints", [3, 4, 2, 0, 0, 0]),
    ],
)
def test_yolo(tmp_path, shape, row, key, expected):
    Image.new("RGB", (10, 8)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(f"0 {row}")
    (tmp_path / "data.yaml").write_text(f"train: .\nnames: [a]\n{shape}")
    assert load_dataset(tmp_path).records[0]["annotations"][0][key] == expected
