import json
import pickle

import numpy as np
import pytest
from detectron2.data import DatasetCatalog
from detectron2.data.build import load_proposals_into_dataset
from detectron2.structures import Boxes, pairwise_iou

import tiny
from ilod import InputError
from ilod.config.loading import load_config
from ilod.data import load_dataset
from ilod.data.proposals.edgeboxes import EdgeBoxes
from ilod.data.proposals.files import read_proposals
from ilod.data.proposals.source import ProposalSource
from ilod.evaluation.recall import proposal_recall
from ilod.experiment.run import run


def rectangle(zoom=1):
    pixels = np.full((200 * zoom, 300 * zoom, 3), 30, np.uint8)
    pixels[50 * zoom : 120 * zoom, 100 * zoom : 220 * zoom] = 220, 40, 40
    return pixels


def overlap(box):
    return pairwise_iou(Boxes([box.tolist()]), Boxes([[100, 50, 220, 120]])).item()


@pytest.mark.parametrize("zoom", [1, 4])
def test_the_best_box_is_the_object(zoom):
    boxes, scores = EdgeBoxes(count=5)(rectangle(zoom))
    assert overlap(boxes[0] / zoom) > 0.85
    assert len(boxes) == 5 and (np.diff(scores) <= 0).all()


def test_a_blank_image_is_its_own_proposal():
    assert EdgeBoxes()(np.zeros((3, 40, 3), np.uint8)).boxes.tolist() == [[0, 0, 40, 3]]


def test_structured_edges(tmp_path):
    """With one tree, which marks the middle of a patch if the gradient there is strong."""
    options = {"stride": 2, "shrinkNumber": 2, "patchSize": 32, "patchInnerSize": 16}
    options |= {"numberOfGradientOrientations": 4, "gradientSmoothingRadius": 0}
    options |= {"regFeatureSmoothingRadius": 2, "ssFeatureSmoothingRadius": 8}
    options |= {"gradientNormalizationRadius": 4, "selfsimilarityGridSize": 5}
    options |= {"numberOfTrees": 1, "numberOfTreesToEvaluate": 1}
    middle = [16 * y + x for y in range(4, 12) for x in range(4, 12)]
    tree = {"childs": [2, 0, 0], "featureIds": [3 * 256 + 8 * 16 + 8, 0, 0]}
    tree |= {"thresholds": [0.3, 0.0, 0.0], "edgeBoundaries": [0, 0, 0, 64], "edgeBins": middle}
    model = tmp_path / "model.json"
    model.write_text(json.dumps({"options": options} | {key: [x] for key, x in tree.items()}))
    propose = EdgeBoxes(model=str(model))
    assert "structured edges" in str(propose)
    assert overlap(propose(rectangle()).boxes[0]) > 0.7


@pytest.mark.parametrize("text", [None, "not a model", "%YAML:1.0\na: 1\n"])
def test_a_bad_edge_model_is_named(tmp_path, text):
    if text:
        (tmp_path / "model.yml").write_text(text)
    with pytest.raises(InputError, match=r"model\.yml"):
        EdgeBoxes(model=str(tmp_path / "model.yml"))(rectangle())


def test_the_cache_is_detectron2s_format_and_follows_the_settings(scenes, tmp_path, monkeypatch):
    records = load_dataset(scenes, "test").records

    def attach(count):
        values = {"ILOD.PROPOSALS.CACHE_DIR": str(tmp_path), "ILOD.PROPOSALS.COUNT": count}
        return ProposalSource(tiny.config(values=values), (), lambda: records).attach(records)

    ours = [x["proposal_boxes"] for x in attach(300)]
    assert proposal_recall(records, ours)["IoU 0.5"] > 70
    [file] = tmp_path.iterdir()
    stock = load_proposals_into_dataset([dict(x) for x in records], str(file))
    assert [sorted(x["proposal_boxes"].tolist()) for x in stock] == [
        sorted(x.tolist()) for x in ours
    ]
    assert len(attach(2)[0]["proposal_boxes"]) == 2
    monkeypatch.delattr(EdgeBoxes, "__call__")
    assert np.array_equal(attach(300)[0]["proposal_boxes"], ours[0])


def test_detectron_files(tmp_path):
    boxes, scores = np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.uint16), np.array([[0.1], [0.9]])
    content = {"indexes": [7], "boxes": [boxes], "scores": [scores], "bbox_mode": 1}
    (tmp_path / "mcg.pkl").write_bytes(pickle.dumps(content, 2))
    assert read_proposals(tmp_path / "mcg.pkl")["7"].boxes.tolist() == [
        [5, 6, 12, 14],
        [1, 2, 4, 6],
    ]


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"ids": print}, "refers to builtins.print"),
        ({"ids": [1], "boxes": [[[0, 0, 1, 1]]], "scores": [[1, 2]]}, "image 1 does not have"),
        ([], "not a file of proposals"),
    ],
)
def test_bad_files(tmp_path, content, cause):
    (tmp_path / "bad.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=rf"bad\.pkl.*{cause}"):
        read_proposals(tmp_path / "bad.pkl")


def test_a_protocol_on_the_users_file(scenes, tmp_path, ilod_command):
    ids = [
        x["image_id"] for split in ("trainval", "test") for x in load_dataset(scenes, split).records
    ]
    file = tmp_path / "mcg.pkl"

    def write(ids, side=50):
        boxes = [np.array([[0, 0, side, side], [20, 20, 90, 90]])] * len(ids)
        file.write_bytes(pickle.dumps({"ids": ids, "boxes": boxes, "scores": [[2, 1]] * len(ids)}))

    values = {f"DATASETS.PROPOSAL_FILES_{phase}": [str(file)] for phase in ("TRAIN", "TEST")}
    values |= {"ILOD.METHOD": "original_ilod", "ILOD.PROTOCOL.INCREMENTS": [3, 2]}
    cfg = load_config(tiny.protocol_file(tmp_path, scenes, values | {"SOLVER.MAX_ITER": 1}))
    write(ids[:-1])
    with pytest.raises(InputError, match=rf"mcg\.pkl: there are no proposals for .* {ids[-1]}"):
        run(cfg)
    assert not (tmp_path / "out").exists()
    write(ids)
    last = run(cfg)["steps"][-1]
    assert last["proposals"] == "mcg.pkl"
    assert DatasetCatalog.get(last["dataset"])[0]["proposal_boxes"][0].tolist() == [0, 0, 50, 50]
    write(ids, side=60)
    with pytest.raises(InputError, match="the data was"):
        run(cfg)

    model, cache = tmp_path / "out/seed0/original_ilod/step1", tmp_path / "cache"
    text = ilod_command("eval", model, scenes, "--json", "ILOD.PROPOSALS.CACHE_DIR", cache).out
    assert json.loads(text)["proposals"] == "EdgeBoxes on gradient edges"
    [entry] = json.loads(ilod_command("predict", model, next(scenes.rglob("*.jpg")), "--json").out)
    assert "detections" in entry
