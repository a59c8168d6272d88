import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from example_runs import NAMES
from ilod import InputError
from ilod.data import load_dataset, read_image
from ilod.data.masks import encode_mask
from ilod.data.writers import WRITERS

CLASSES = [*NAMES, "no", "007"]
LABELS = [{"class": x, "score": 0.9, "box": [i, 0, i + 12, 30]} for i, x in enumerate(CLASSES)]
UNSURE = {"class": "no", "score": 0.1, "box": [1, 1, 5, 5]}


@pytest.fixture
def files(tmp_path):
    """Names that collide once flattened, or that a reader could take for something else."""
    names = ["train/x.jpg", "train_x.png", "TRAIN_X.jpg", "# photo 1.jpg", os.fsdecode(b"\xe9.png")]
    paths = {tmp_path / "in" / name: Path(name) for name in names}
    (exif := Image.Exif())[274] = 6  # Stored 30 x 40, and displayed 40 x 30.
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30, 40), (index * 50, 0, 0)).save(path, exif=exif)
    return paths


def write(format, folder, files, labels=LABELS, ids=None):
    """Every image but the last gets `labels`."""
    writer = WRITERS[format](folder, files, CLASSES)
    if ids:
        writer.use_ids_of(ids)
    with writer.writing():
        for index, file in enumerate(files, 1):
            own = labels * (index < len(files))
            writer.add(file, None, read_image(file), own, [*own, UNSURE])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["out", "labels", "annotations", "images", "val"])
@pytest.mark.parametrize("format", WRITERS)
def test_our_readers_get_back_what_was_written(tmp_path, files, format, name):
    write(format, tmp_path / name, files)
    dataset = load_dataset(tmp_path / name)
    assert (dataset.format, dataset.problems, len(dataset.records)) == (format, [], len(files))
    by_content = {Path(x["file_name"]).read_bytes(): x["annotations"] for x in dataset.records}
    *labelled, background = (by_content[file.read_bytes()] for file in files)
    assert background == []
    for boxes in labelled:
        assert [dataset.class_names[x["category_id"]] for x in boxes] == CLASSES
        assert np.allclose([x["bbox"] for x in boxes], [x["box"] for x in LABELS], atol=0.001)


@pytest.mark.parametrize(
    ("format", "labels"),
    [
        ("coco", "annotations.json"),
        ("yolo", "labels/train_x.txt"),
        ("voc", "Annotations/train_x.xml"),
    ],
)
def test_corrections_and_other_files_are_never_replaced(tmp_path, files, format, labels):
    out = tmp_path / "out"
    write(format, out, files)
    write(format, out, files, LABELS[:1])
    with pytest.raises(InputError, match="not part of this dataset"):
        write(format, out, dict(list(files.items())[:2]))
    (out / labels).write_text("corrected")
    before = contents(out)
    with pytest.raises(InputError, match=f"{labels} would be written over"):
        write(format, out, files)
    assert contents(out) == before


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_pycocotools_scores_the_results(tmp_path, files, kind):
    mask = encode_mask(np.tri(30, 40, dtype=bool))
    label = LABELS[0] | {"mask": mask, "keypoints": [[2.5, 3.5, 0.8], [1, 1, 0.01]]}
    write("coco", tmp_path / "out", files, [label])
    truth = COCO(tmp_path / "out/annotations.json")
    assert (truth.anns[1]["area"], truth.anns[1]["keypoints"]) == (465, [2, 3, 2, 0.5, 0.5, 0])
    results = truth.loadRes(str(tmp_path / "out/detections.json"))
    assert (len(truth.anns), len(results.anns)) == (4, 9)
    evaluation = COCOeval(truth, results, kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_the_ids_of_a_users_annotations(tmp_path, files):
    files = dict(list(files.items())[:2])
    names = {7: "val/x.jpg", 8: "train\\x.jpg", "a": "train_x.png"}
    images = [{"id": key, "file_name": name} for key, name in names.items()]
    document = {"images": images, "categories": [{"id": 90, "name": "No"}]}
    (ids := tmp_path / "mine.json").write_text(json.dumps(document))
    write("coco", tmp_path / "out", files, ids=ids)
    results = json.loads((tmp_path / "out/detections.json").read_text())
    assert [(x["image_id"], x["category_id"]) for x in results] == [(8, 90), (8, 90), ("a", 90)]
    assert len(load_dataset(tmp_path / "out").class_names) == len(CLASSES)
    for damage, cause in ({"images": images[:2]}, r"train_x\.png"), ({"images": 1}, "not a COCO"):
        ids.write_text(json.dumps(document | damage))
        with pytest.raises(InputError, match=cause):
            write("coco", tmp_path / "other", files, ids=ids)
    assert not (tmp_path / "other").exists()
