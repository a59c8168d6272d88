import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tiny
from ilod import InputError
from ilod.commands.run import run_and_report
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.evaluation.coco import build_evaluator
from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.results import as_scores
from ilod.experiment.plan import plan
from ilod.report.terminal import print_results

CONFIGS = [*sorted(SHIPPED.glob("coco/*.yaml")), *sorted(SHIPPED.glob("paper/coco_*.yaml"))]


@pytest.fixture(scope="module")
def root(synthetic_coco, tmp_path_factory):
    """The drawn COCO 2017, and the same images as COCO 2014 lays them out."""
    root = tmp_path_factory.mktemp("coco")
    coco = shutil.copytree(synthetic_coco / "coco", root / "coco")
    train, val = (
        json.loads((coco / f"annotations/instances_{x}2017.json").read_text())
        for x in ("train", "val")
    )
    for box in val["annotations"]:  # Or the last five ids would have no object to score.
        box["category_id"] = {2: 90}.get(box["category_id"], box["category_id"])
    (coco / "annotations/instances_val2017.json").write_text(json.dumps(val))
    for split, folder, document, images in [
        ("train", "train", train, train["images"][:25]),
        ("valminusminival", "val", train, train["images"][25:]),
        ("minival", "val", val, val["images"]),
    ]:
        ids = {image["id"] for image in images}
        boxes = [x for x in document["annotations"] if x["image_id"] in ids]
        text = json.dumps(document | {"images": images, "annotations": boxes})
        (coco / f"annotations/instances_{split}2014.json").write_text(text)
        (coco / f"{folder}2014").mkdir(exist_ok=True)
        for name in (image["file_name"] for image in images):
            shutil.copy(next(coco.glob(f"*2017/{name}")), coco / f"{folder}2014")
    return root


@pytest.fixture(autouse=True)
def _datasets(root, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))


def training_of(name, step):
    return plan(load_config(SHIPPED / f"{name}.yaml"))[step]


def score(training, detect):
    """`detect` turns a record and its ordinary objects into boxes, scores and classes."""
    evaluator = build_evaluator(training.cfg.DATASETS.TEST[0])
    for record in evaluator.records:
        detections = detect(record, [x for x in record["annotations"] if not x["iscrowd"]])
        boxes, scores, classes = (torch.tensor([x[i] for x in detections]) for i in range(3))
        instances = Instances(
            (1, 1), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes.long()
        )
        evaluator.process([record], [{"instances": instances}])
    return as_scores(evaluator.evaluate())


def test_class_orders():
    assert training_of("coco/75+5", 1).class_names[74:] == [
        *("truck", "tv", "umbrella", "vase", "wine glass", "zebra")
    ]
    assert training_of("coco/40+40_by_id", 0).class_names[::39] == ["person", "bottle"]
    with pytest.raises(InputError, match="ORDER is 'ids', but must be alphabetical or id"):
        plan(load_config(CONFIGS[0], ["ILOD.PROTOCOL.ORDER", "ids"]))


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_the_2014_layout_gives_the_same_images(phase):
    old, new = (
        DatasetCatalog.get(training_of(name, 1).cfg.DATASETS[phase][0])
        for name in ("paper/coco_40+40", "coco/40+40")
    )
    assert [x["annotations"] for x in old] == [x["annotations"] for x in new]
    folders = {x["file_name"].split("/")[-2] for x in old}
    assert folders == ({"train2014", "val2014"} if phase == "TRAIN" else {"val2014"})


@pytest.mark.parametrize("name, step", [("coco/40+40", 0), ("coco/70+10_by_id", 1)])
def test_only_the_class_without_detections_drops(name, step):
    training = training_of(name, step)
    gone = training.class_names.index("car")

    def perfect(_, objects):
        return [(x["bbox"], 0.9, x["category_id"]) for x in objects]

    whole = score(training, perfect)
    present = {name for name, x in whole["per_class"].items() if x["AP"] is not None}
    assert 30 < len(present) < len(training.class_names)
    assert [whole[key] for key in ("AP", "AP50", "AP_old")] == pytest.approx([100] * 3)
    less = score(training, lambda *given: [x for x in perfect(*given) if x[2] != gone])
    for name in present:
        expected = dict.fromkeys(["AP50", "AP75", "AP"], 0 if name == "car" else 100)
        assert less["per_class"][name] == pytest.approx(expected)


def test_no_detections_score_zero():
    assert score(training_of("coco/40+40", 0), lambda *_: [])["AP"] == 0


def test_ap_is_that_of_pycocotools(root):
    training, random, listed = training_of("coco/75+1x5", 3), np.random.default_rng(0), []
    ground_truth = COCO(root / "coco/annotations/instances_val2017.json")
    by_name = {x["name"]: x["id"] for x in ground_truth.dataset["categories"]}
    ids = [by_name[name] for name in training.class_names]

    def noisy(record, _):
        detections = []
        for box in record["annotations"] * 2:
            x0, y0, x1, y1 = box["bbox"]
            xywh = np.array([x0, y0, x1 - x0, y1 - y0])
            x, y, w, h = (xywh + random.normal(0, 0.08, 4) * np.tile(xywh[2:], 2)).round().tolist()
            label = box["category_id"] if random.random() < 0.8 else int(random.integers(len(ids)))
            value = int(random.integers(1, 16)) / 16  # With ties.
            detections.append(([x, y, x + w, y + h], value, label))
            entry = {"category_id": ids[label], "bbox": [x, y, w, h], "score": value}
            listed.append(entry | {"image_id": record["image_id"]})
        return detections

    row = score(training, noisy)
    for suffix, chosen in {"": ids, "_old": ids[:75], "_new": ids[75:]}.items():
        reference = COCOeval(ground_truth, ground_truth.loadRes(listed), "bbox")
        reference.params.catIds = chosen
        reference.evaluate(), reference.accumulate(), reference.summarize()
        ours = [row[f"AP{suffix}"], row[f"AP50{suffix}"]]
        assert ours == pytest.approx(100 * reference.stats[:2], abs=1e-6)
        assert 5 < ours[0] < ours[1] < 100


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_every_protocol_runs(file, tmp_path, capsys):
    short = {"SOLVER.MAX_ITER": 1, "TEST.DETECTIONS_PER_IMAGE": 2, "OUTPUT_DIR": str(tmp_path)}
    cfg = tiny.config(values=short | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})
    protocol = load_config(file).ILOD.PROTOCOL
    results = run_and_report(changed(cfg, {"ILOD.PROTOCOL": protocol}))
    assert [len(row["new_classes"]) for row in results["steps"]] == protocol.INCREMENTS
    last = json.loads((tmp_path / "results.json").read_text())["steps"][-1]
    assert last["ap_rule"] == "coco" and "AP50_all_point" not in last
    assert all(last[f"{x}{group}"] >= 0 for x in ("AP", "AP50") for group in ("", "_old", "_new"))
    print_results([results])
    for text in capsys.readouterr().out, (tmp_path / "report.md").read_text():
        assert "COCO's rule" in text and "AP new" in text and "11-point" not in text


def test_masks_are_scored_by_their_pixels():
    evaluator = build_evaluator(training_of("coco/40+40", 0).cfg.DATASETS.TEST[0])
    ground_truth = GroundTruth.of(evaluator.records, masks=True)
    ground_truth = ground_truth[ground_truth.ordinary]
    detections = Detections(
        ground_truth.image,
        ground_truth.classes,
        ground_truth.boxes + 1000,
        np.ones(len(ground_truth)),
    )
    detections.masks[:] = ground_truth.masks
    evaluator._parts = [detections]
    means = evaluator.evaluate()["bbox"]
    assert (means["mask_AP"], means["AP"]) == (pytest.approx(100), 0)
