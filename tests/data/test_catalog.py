import copy
import json

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ilod.config.loading import load_config
from ilod.data.catalog import Source, get_records, register_builtin_splits, register_split
from ilod.data.protocol import Protocol
from ilod.experiment.plan import plan

NAMES = ["19+1", "15+5", "10+10", "15+1x5", "10+2x5", "5+5x3"]


@pytest.fixture
def voc(unpacked, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(unpacked("voc2007-labels")))
    register_builtin_splits()


@pytest.mark.parametrize("name", NAMES)
def test_the_voc_splits_have_the_known_sizes_and_only_their_own_labels(voc, reference, name):
    for step in json.loads(reference("voc2007-facts.json").read_text())["protocols"]["steps"][name]:
        split = f"voc_2007_trainval_{name}_step{step['step']}"
        records, classes = DatasetCatalog.get(split), MetadataCatalog.get(split).thing_classes
        boxes = [box for record in records for box in record["annotations"]]
        assert len(records) == step["trainval_images"]
        assert sorted({classes[box["category_id"]] for box in boxes}) == step["classes"]
        assert not any(box["difficult"] for box in boxes)


def test_a_test_split_has_every_image_and_the_classes_so_far(voc):
    records = DatasetCatalog.get("voc_2007_test_15+1x5_step2")
    boxes = [box for record in records for box in record["annotations"]]
    assert len(records) == 4952
    assert {box["category_id"] for box in boxes} == set(range(17))
    assert any(box["difficult"] for box in boxes)
    assert len(DatasetCatalog.get("voc_2007_trainval_15+5_step1_joint")) == 5011


def test_a_users_order_gets_splits_of_its_own(voc):
    order = MetadataCatalog.get("voc_2007_test_19+1_step1").thing_classes[::-1]
    last = plan(load_config("configs/voc/19+1.yaml", ["ILOD.PROTOCOL.CLASSES", order]))[1]
    assert len(DatasetCatalog.get(last.cfg.DATASETS.TRAIN[0])) == 238  # Aeroplanes.
    assert len(DatasetCatalog.get("voc_2007_trainval_19+1_step1")) == 256


def coco_split(root):
    source = Source.find(str(root / "coco"))
    protocol = Protocol(source.classes("train2017"), [70, 10])
    return register_split(source, protocol, protocol[1], "train2017", "joint", "coco")


@pytest.mark.parametrize("masks", [False, True])
def test_records_from_the_catalog_are_safe_to_change(synthetic_coco, masks):
    name = coco_split(synthetic_coco)
    before = copy.deepcopy(records := get_records(name, masks))
    box = records[0]["annotations"].pop()
    assert type(box) is dict and box["bbox_mode"] is BoxMode.XYXY_ABS
    box["bbox"][0] = box["category_id"] = records[0]["width"] = -1
    assert get_records(name, masks) == before


def test_a_split_without_masks_differs_in_nothing_else(synthetic_coco):
    lean = get_records(name := coco_split(synthetic_coco), masks=False)
    full = DatasetCatalog.get(name)
    for record in full:
        for box in record["annotations"]:
            del box["segmentation"]
    assert lean == full
