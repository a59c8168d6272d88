"""The layouts and habits of labelling and conversion tools."""

import json

import pytest

from ilod import InputError
from ilod.data import find_splits, load_dataset

ROW, PEN = "0 0.4 0.4 0.4 0.4", ("pen", 20, 10, 60, 30)
RLE = {"size": [50, 100], "counts": [1010, *[20, 30] * 39, 20, 2020]}


def xml(name="pen", extra="", header=""):
    box = "<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>60</xmax><ymax>30</ymax></bndbox>"
    return f"{header}<annotation><object><name>{name}</name>{box}{extra}</object></annotation>"


def coco(file="a.jpg", **entry):
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 20]} | entry
    images, categories = [{"id": 1, "file_name": file}], [{"id": 1, "name": "pen"}]
    return json.dumps({"images": images, "annotations": [annotation], "categories": categories})


@pytest.mark.parametrize(
    ("image", "files"),
    [
        ("data/a.jpg", {"labels/a.xml": xml()}),
        ("train/data/a.jpg", {"train/labels/a.xml": xml()}),
        ("photos/a.jpg", {"boxes/a.xml": xml()}),
        ("photos/a.jpg", {"annotations.json": coco()}),
        ("photos/day/a.jpg", {"annotations.json": coco("day/a.jpg")}),
        ("images/default/a.jpg", {"annotations/instances_default.json": coco()}),
        ("images/a b.jpg", {"result.json": coco("/data/local-files/?d=x%2Fa%20b.jpg")}),
        ("images/a.jpg", {"result.json": coco("https://host/bucket/a.jpg?Expires=1/2")}),
        ("a.jpg", {"x.json": coco(bbox=None, segmentation=RLE)}),
        ("a.jpg", {"x.json": coco(bbox=[0, 0, 0, 0], segmentation=[[20, 10, 60, 10, 60, 30]])}),
        ("a.jpg", {"x.json": coco(bbox=[30, 0, 20, 40], attributes={"rotation": 270})}),
        ("images/a.jpg", {"labels/a.txt": ROW, "data.yaml": "names: [pen]"}),
        ("images/a.jpg", {"labels/a.txt": ROW, "data.yaml": "names: [pen]\ntrain: [images/a.jpg]"}),
        ("train/images/a.jpg", {"train/labels/a.txt": ROW, "train/data.yaml": "names: [pen]"}),
        ("images/train/a.jpg", {"labels/train/a.txt": ROW, "labels/train/classes.txt": "pen"}),
        ("data/a.jpg", {"data/a.txt": ROW, "obj.names": "pen", "images.txt": "data/a.jpg"}),
        ("data/a.jpg", {"labels/a.txt": ROW, "classes.txt": "0: 'pen'"}),
        ("images/é a.jpg", {"labels/%C3%A9%20a.txt": ROW, "classes.txt": "pen"}),
        ("images/a.jpg", {"labels/0a1b2c3d-a.txt": ROW, "classes.txt": "pen"}),
        ("a.jpg", {"a.jpg.txt": ROW, "classes.txt": "pen"}),
        ("a.jpg", {"a.txt": f"{ROW} 0.3 0.3 2 0.5 0.5 1", "classes.txt": "pen"}),
        ("a.jpg", {"a.txt": f"{ROW} 0.3 0.3 1", "classes.txt": "pen"}),
        ("é.jpg", {"%C3%A9.xml": xml()}),
    ],
)
@pytest.mark.parametrize("masks", [True, False])
def test_one_box_however_it_is_exported(tree, boxes, image, files, masks):
    assert boxes(load_dataset(tree({image: None} | files), masks=masks)) == {image: [PEN]}


def test_masks_can_be_left_out(tree):
    root = tree({"a.jpg": None, "x.json": coco(segmentation=[[20, 10, 60, 10, 60, 30]])})
    full, lean = (load_dataset(root, masks=x).records[0]["annotations"][0] for x in (True, False))
    assert full == lean | {"segmentation": [[20, 10, 60, 10, 60, 30]]} != lean


def test_cvats_rotation_in_voc(tree, boxes):
    turn = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
    dataset = load_dataset(tree({"a.jpg": None, "a.xml": xml(extra=turn)}))
    # The half-sides become 20 cos 30 + 10 sin 30 and 20 sin 30 + 10 cos 30.
    assert boxes(dataset) == {"a.jpg": [("pen", 17.679, 1.34, 62.321, 38.66)]}
    assert "rotated box enclosed" in [problem.kind for problem in dataset.problems]


@pytest.mark.parametrize(
    ("declared", "real"),
    [("utf8", "utf-8"), ("GBK", "gbk"), ("Shift_JIS", "sjis"), ("utf-16", "utf-8")],
)
def test_xml_encodings(tree, declared, real):
    text = xml("猫", header=f"<?xml version='1.0' encoding='{declared}'?>")
    assert load_dataset(tree({"a.jpg": None, "a.xml": text.encode(real)})).class_names == ["猫"]


def test_each_folder_of_labels_follows_its_own_class_list(tree, boxes):
    files = {f"{folder}/a.jpg": None for folder in ("train", "train/more", "val")}
    files |= {name.replace(".jpg", ".txt"): ROW for name in files}
    lists = {"train": "cat\ndog", "train/more": "pen", "val": "dog\ncat"}
    root = tree(files | {f"{folder}/classes.txt": text for folder, text in lists.items()})
    found = boxes(load_dataset(root)) | boxes(load_dataset(root, "val"))
    assert [rows[0][0] for rows in found.values()] == ["cat", "pen", "dog"]
    tree({"data.yaml": "train: train\nval: val\nnames: [cat, dog]"})
    with pytest.raises(InputError, match=r"val/classes\.txt and .*data\.yaml number the classes"):
        load_dataset(root, "val")


def test_keypoints_without_visibilities_are_not_taken_for_a_polygon(tree):
    files = {"a.jpg": None, "a.txt": "0 0.6 0.5 0.1 0.1 0.55 0.45 0.65 0.55", "classes.txt": "pen"}
    with pytest.raises(InputError, match="kpt_shape"):
        load_dataset(tree(files))


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.txt": ROW, "classes.txt": "pen"},
        {"train/a.txt": ROW, "test/b.txt": "", "data.yaml": "train: train\ntest: test\nnames: [a]"},
        {"train.json": coco(), "test.json": '{"images": [{"id": 1, "file_name": "b.jpg"}]}'},
        {"train/a.xml": xml(), "test/b.xml": "<annotation/>"},
        {"Annotations/a.xml": xml(), "ImageSets/train.txt": "a", "ImageSets/test.txt": "b"},
    ],
)
def test_an_unlabelled_split_does_not_validate(tree, files):
    splits = find_splits(tree({"train/a.jpg": None, "test/b.jpg": None} | files))
    assert (splits.train, splits.val, splits.note) == ("train", None, "test has no labels")


def test_another_splits_namesake_is_not_taken_for_a_missing_image(tree):
    with pytest.raises(InputError, match="image file not found"):
        load_dataset(tree({"train.json": coco(), "val/a.jpg": None}))
