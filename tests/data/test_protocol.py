import json

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from ilod import InputError
from ilod.config.loading import SHIPPED, load_config
from ilod.data.catalog import register_builtin_splits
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


@pytest.mark.parametrize("folder", ["paper", "quick", "voc", "voc/tune"])
@pytest.mark.parametrize("name", NAMES)
def test_shipped_configs_run_the_protocol_that_they_are_named_for(folder, name):
    stages = plan(load_config(SHIPPED / folder / f"{name}.yaml"))
    train, test = ("train", "val") if folder == "voc/tune" else ("trainval", "test")
    assert (*stages[1].cfg.DATASETS.TRAIN, *stages[1].cfg.DATASETS.TEST) == (
        f"voc_2007_{train}_{name}_step1",
        f"voc_2007_{test}_{name}_step1",
    )
    assert stages[-1].cfg.MODEL.ROI_HEADS.NUM_CLASSES == 20


@pytest.mark.parametrize(("name", "iterations"), [("19+1", 10000), ("15+5", 40000)])
def test_the_papers_schedule_and_ablation(name, iterations):
    base, step = plan(load_config(f"configs/paper/{name}.yaml"))
    assert (base.cfg.SOLVER.BASE_LR, base.cfg.SOLVER.MAX_ITER) == (0.001, 40000)
    assert (0.0001, iterations) == (step.cfg.SOLVER.BASE_LR, step.cfg.SOLVER.MAX_ITER)
    ablated = plan(load_config(f"configs/paper/{name}_no_feature.yaml"))
    assert ablated[0].folder == base.folder
    assert ablated[1].folder != step.folder
    assert ablated[1].cfg.ILOD.DISTILL.FEATURE_WEIGHT == 0


def test_steps_and_names():
    protocol = Protocol("abcdefg", [2, 1, 1, 3])
    assert protocol.name == "2+1x2+3"
    assert ["".join(step.new_classes) for step in protocol] == ["ab", "c", "d", "efg"]
    assert protocol[-1].old_classes == tuple("abcd")


@pytest.mark.parametrize(
    ("classes", "increments"), [("ab", [1]), ("ab", [2, 0]), ("aA", [1, 1]), ("ab", ["1+1"])]
)
def test_impossible_protocols_are_refused(classes, increments):
    with pytest.raises(InputError):
        Protocol(classes, increments)
