"""The readers on the reference datasets."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ilod import InputError
from ilod.data import class_key, find_splits, load_dataset, read_image


def check_case(dataset, case):
    assert dataset.format == case["format"]
    assert sorted(os.path.basename(r["file_name"]) for r in dataset.records) == sorted(
        case["boxes"]
    )
    for record in dataset.records:
        name, annotations = os.path.basename(record["file_name"]), record["annotations"]
        assert [
            [class_key(dataset.class_names[a["category_id"]]), a["bbox"]] for a in annotations
        ] == [[label, pytest.approx(box, abs=0.01)] for label, *box in case["boxes"][name]]
        for key, listed in (("difficult", "difficult"), ("iscrowd", "crowd")):
            expected = case.get(listed, {}).get(name, [])
            if "ignore" not in case["path"]:
                assert [i for i, a in enumerate(annotations) if a[key]] == expected
        pixels = read_image(record["file_name"])
        assert pixels.shape == (record["height"], record["width"], 3)
        assert pixels.std() > 5 or not annotations


@pytest.mark.parametrize(("form", "count"), [("voc", 37), ("coco", 27), ("yolo", 9)])
def test_messy_cases(unpacked, subtests, form, count):
    root = unpacked("messy")
    cases = json.loads((root / "expected.json").read_text(encoding="utf-8"))
    cases = {name: case for name, case in cases.items() if case["format"] == form}
    assert len(cases) == count
    for name, case in cases.items():
        # The case's folder, with no split named, must do as well as the exact path.
        for path, split in ((case["path"], case.get("split")), (name, None)):
            with subtests.test(path=path, split=split):
                if "refuse" in case:
                    with pytest.raises(InputError) as error:
                        load_dataset(root / path, split)
                    assert case["refuse_file"] in str(error.value)
                else:
                    check_case(load_dataset(root / path, split), case)
        if "val_path" in case:
            check_case(load_dataset(root / case["val_path"]), case)
        if "refuse" not in case:  # Where there is a second split, it repeats the first.
            assert find_splits(root / name).val is None


@pytest.fixture
def drawn_voc(scenes, tmp_path):
    """A VOC dataset with train, val, trainval and test splits, and a box of a single pixel."""
    root = shutil.copytree(scenes, tmp_path / "voc")
    ids = (root / "ImageSets/Main/trainval.txt").read_text().split()
    (root / "ImageSets/Main/train.txt").write_text("\n".join(ids[:11]))
    (root / "ImageSets/Main/val.txt").write_text("\n".join(ids[11:]))
    tree = ElementTree.parse(path := root / f"Annotations/{ids[0]}.xml")
    for coordinate in tree.find("object/bndbox"):
        coordinate.text = "9"
    tree.write(path)
    return root


@pytest.fixture
def drawn_roboflow(synthetic_coco, tmp_path):
    """Roboflow's COCO layout, whose ids start at 0 and whose first category has no boxes."""
    for source, split in ("train2017", "train"), ("val2017", "valid"):
        folder = shutil.copytree(synthetic_coco / "coco" / source, tmp_path / split)
        path = synthetic_coco / f"coco/annotations/instances_{source}.json"
        document = json.loads(path.read_text())
        ids = {image["id"]: index for index, image in enumerate(document["images"])}
        for image in document["images"]:
            image["id"] = ids[image["id"]]
        for index, annotation in enumerate(document["annotations"]):
            annotation.update(id=index, image_id=ids[annotation["image_id"]], segmentation=[])
        document["categories"].insert(0, {"id": 0, "name": "things", "supercategory": "none"})
        (folder / "_annotations.coco.json").write_text(json.dumps(document))
    return tmp_path


@pytest.mark.parametrize(("drawn", "images"), [(True, 16), (False, 5011)])
def test_voc_boxes_are_the_xml_boxes(drawn_voc, unpacked, drawn, images):
    root = drawn_voc if drawn else unpacked("voc2007-labels")
    dataset = load_dataset(root, "trainval", require_images=drawn)
    assert len(dataset.records) == images
    for record in dataset.records:
        assert record["file_name"] == str(dataset.root / f"JPEGImages/{record['image_id']}.jpg")
        root = ElementTree.parse(dataset.root / f"Annotations/{record['image_id']}.xml")
        for annotation, element in zip(record["annotations"], root.findall("object"), strict=True):
            tags = ("xmin", "ymin", "xmax", "ymax")
            x0, y0, x1, y1 = (int(element.findtext(f"bndbox/{tag}")) for tag in tags)
            assert annotation["bbox"] == [x0 - 1, y0 - 1, x1, y1]
            assert annotation["difficult"] == int(element.findtext("difficult", "0"))
            assert dataset.class_names[annotation["category_id"]] == element.findtext("name")


@pytest.mark.parametrize(
    ("name", "train", "val", "images"),
    [
        ("drawn_voc", "train", "val", (11, 5)),
        ("drawn_roboflow", "train", "valid", (40, 30)),
        ("synthetic_coco", "train2017", "val2017", (40, 30)),
    ],
)
def test_default_splits(request, name, train, val, images):
    root = request.getfixturevalue(name)
    splits = find_splits(root)
    assert (splits.train, splits.val) == (train, val)
    assert tuple(len(load_dataset(root, s).records) for s in (None, "val")) == images


def test_coco_keeps_crowds_and_background(synthetic_coco):
    dataset = load_dataset(synthetic_coco / "coco/val2017")
    annotations = [a for record in dataset.records for a in record["annotations"]]
    assert (len(annotations), sum(a["iscrowd"] for a in annotations)) == (29 * 8 + 6, 6)
    assert sum(not record["annotations"] for record in dataset.records) == 1
    assert (len(dataset.class_names), dataset.class_names[0]) == (80, "person")


def test_reading_needs_no_torch():
    code = (
        "import sys, ilod.data, ilod.data.holdout, ilod.data.summary\n"
        "assert not {'torch', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])
