from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from PIL import Image

import tiny
from ilod import InputError
from ilod.data import images, load_dataset
from ilod.data.loaders import DetectionLoader, TrainLoader


@pytest.fixture
def records(scenes):
    return load_dataset(scenes, "trainval").records


@pytest.mark.parametrize("image_format", ["RGB", "BGR"])
@pytest.mark.parametrize("short", [64, 200])
def test_batches_equal_those_of_detectron2s_mapper(records, short, image_format):
    values = {"INPUT.MIN_SIZE_TRAIN": (short,), "INPUT.MAX_SIZE_TRAIN": 280}
    cfg = tiny.config(values=values | {"INPUT.RANDOM_FLIP": "none", "INPUT.FORMAT": image_format})
    by_name = {record["file_name"]: record for record in records}
    for item in next(iter(TrainLoader(cfg, records))):
        expected = DatasetMapper(cfg, True)(by_name[item["file_name"]])
        assert (item["image"].int() - expected["image"]).abs().max() <= 1
        torch.testing.assert_close(*(x["instances"].gt_boxes.tensor for x in (item, expected)))
        assert torch.equal(*(x["instances"].gt_classes for x in (item, expected)))


@pytest.mark.parametrize(("count", "sides"), [(16, {32, 64}), (15, {64})])
def test_only_a_few_images_are_also_shrunk(records, count, sides):
    values = {"ILOD.FEW_IMAGES.COUNT": count, "ILOD.FEW_IMAGES.SCALES": [0.5]}
    batches = islice(TrainLoader(tiny.config(values=values), records), 10)
    assert {min(item["image"].shape[1:]) for batch in batches for item in batch} == sides


@pytest.mark.parametrize("flip", ["horizontal", "vertical"])
def test_boxes_follow_their_objects(tmp_path, flip):
    pixels = np.zeros((60, 100, 3), dtype=np.uint8)
    pixels[10:25, 20:45] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    boxes = [
        {"bbox": [20, 10, 25, 15], "bbox_mode": 1, "category_id": 1},
        {"bbox": [0, 0, 9, 9], "bbox_mode": 0, "category_id": 0, "iscrowd": 1},
        {"bbox": [120, 0, 130, 9], "bbox_mode": 0, "category_id": 0},
    ]
    record = {
        "file_name": str(tmp_path / "a.png"),
        "height": 60,
        "width": 100,
        "annotations": boxes,
    }
    values = {"INPUT.MIN_SIZE_TRAIN": (30, 120), "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range"}
    cfg = tiny.config(values=values | {"INPUT.MAX_SIZE_TRAIN": 200, "INPUT.RANDOM_FLIP": flip})
    places = set()
    for item, _ in islice(TrainLoader(cfg, [record]), 12):
        y, x = (item["image"][0] > 127).nonzero().T.tolist()
        [box] = item["instances"].gt_boxes.tensor.tolist()
        assert box == pytest.approx([min(x), min(y), max(x) + 1, max(y) + 1], abs=1)
        assert len(item["crowd_boxes"]) == 1
        places.add((box[0] > item["image"].shape[2] / 2, box[1] > item["image"].shape[1] / 2))
    assert places == {(False, False), (flip == "horizontal", flip == "vertical")}


def test_the_cache_keeps_its_budget_and_changes_no_batch(records, monkeypatch):
    reads, read = [], images.read_image
    monkeypatch.setattr(images, "read_image", lambda path: reads.append(path) or read(path))
    streams = []
    for images_kept in 0, 5, 100:
        budget = images_kept * 64 * 96 * 3
        loader = TrainLoader(tiny.config(values={"ILOD.CACHE_GB": budget / 2**30}), records)
        streams.append([[item["image"] for item in batch] for batch in islice(loader, 40)])
        assert loader.store.used == min(budget, len(records) * 64 * 96 * 3)
    torch.testing.assert_close(streams[0], streams[1])
    torch.testing.assert_close(streams[0], streams[2])
    reads.clear()
    list(islice(loader, 40))
    assert reads == []


def test_detection_batches_cover_each_image_once_and_pad_none(tmp_path):
    records = []
    for i, size in enumerate([(90, 60), (60, 90), (90, 60), (300, 200), (50, 50)]):
        Image.new("RGB", size).save(path := tmp_path / f"{i}.png")
        records.append({"file_name": str(path), "width": size[0], "height": size[1], "image_id": i})
    batches = list(DetectionLoader(tiny.config(), records))
    assert sorted([item["image_id"] for item in batch] for batch in batches) == [
        [0, 2, 3],
        [1],
        [4],
    ]
    with pytest.raises(InputError, match=r"0\.png is 90x60, but its labels are for 80x60"):
        list(DetectionLoader(tiny.config(), [records[0] | {"width": 80}]))
