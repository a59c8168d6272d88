import json

import pytest

from ilod import InputError
from ilod.data import find_splits, load_dataset

CAT = [("cat", 10, 5, 30, 25)]


def coco(name="a.jpg", annotation=(), **lists):
    document = {
        "images": [{"id": 7, "file_name": name, "width": 100, "height": 50}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 10, "bbox": [10, 5, 20, 20], **dict(annotation)}
        ],
        "categories": [{"id": 10, "name": "cat"}, {"id": 9, "name": "dog"}],
    }
    return json.dumps(document | lists)


@pytest.mark.parametrize(
    ("file", "folder", "train", "val"),
    [
        ("annotations/instances_{}.json", "{}", "train2017", "val2017"),
        ("annotations/instances_{}.json", "images/{}", "Train", "Validation"),
        ("{}/_annotations.coco.json", "{}", "train", "valid"),
        ("{}/labels.json", "{}/data", "train", "validation"),
        ("{}.json", "{}", "train", "test"),
    ],
)
def test_layouts(tree, boxes, file, folder, train, val):
    for split in (train, val):
        root = tree({file.format(split): coco(), f"{folder.format(split)}/a.jpg": None})
    splits = find_splits(root)
    assert (splits.train, splits.val) == (train, val)
    assert boxes(load_dataset(root)) == {f"{folder.format(train)}/a.jpg": CAT}
    expected = {f"{folder.format(val)}/a.jpg": CAT}
    assert boxes(load_dataset(root, val.upper())) == expected
    assert boxes(load_dataset(root / file.format(val))) == expected
    assert boxes(load_dataset(root / folder.format(val).removesuffix("/data"))) == expected
    assert find_splits(root / file.format(val)).val is None


def test_other_json_files_are_not_splits(tree):
    files = {f"annotations/{task}_train2017.json": coco() for task in ("instances", "captions")}
    root = tree(files | {"train2017/a.jpg": None, "train2014/a.jpg": None, "notes.json": "{}"})
    assert find_splits(root).names == ["train2017"]
    with pytest.raises(InputError, match="train2014: no dataset found"):
        load_dataset(root / "train2014")


def test_empty_validation_file_is_not_overlooked(tree):
    root = tree({"train.json": coco(), "val.json": "", "a.jpg": None})
    with pytest.raises(InputError, match=r"val\.json: malformed or truncated"):
        find_splits(root)


def test_record(tree):
    annotation = {"ignore": True, "area": 150, "image_id": "7", "category_id": 10.0}
    root = tree({"x.json": coco(annotation=annotation).encode("utf-16"), "images/A.JPG": None})
    dataset = load_dataset(root / "x.json")
    assert (dataset.class_names, dataset.split, dataset.problems) == (["dog", "cat"], None, [])
    box = {"bbox": [10, 5, 30, 25], "bbox_mode": 0, "category_id": 1, "area": 150}
    assert dataset.records == [
        {
            "file_name": f"{root}/images/A.JPG",
            "image_id": 7,
            "height": 50,
            "width": 100,
            "annotations": [box | {"difficult": 0, "iscrowd": 1}],
        }
    ]


@pytest.mark.parametrize(
    ("content", "expected", "kind"),
    [
        (coco("D:\\mine\\a.jpg"), CAT, "picture found elsewhere"),
        (coco(annotation={"bbox": [30, 25, -20, -20]}), CAT, "box corners swapped"),
        (coco(annotation={"bbox": [10, 5, 0, 20]}), [], "empty box skipped"),
        (coco(annotation={"image_id": 8}), [], "annotation without picture skipped"),
        (
            coco(annotation={"bbox": [], "segmentation": [[10, 5, 30, 9, 12, 25]]}),
            CAT,
            "box taken from polygon",
        ),
    ],
)
def test_repairs_are_listed(tree, boxes, content, expected, kind):
    dataset = load_dataset(tree({"x.json": content, "a.jpg": None}))
    assert boxes(dataset) == {"a.jpg": expected}
    assert [problem.kind for problem in dataset.problems] == [kind]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[]", 'no "images" list'),
        (coco(annotations=[3]), 'entry 1 of "annotations" is not an object'),
        (coco(images=[{"file_name": "a.jpg"}]), "no usable id"),
        (coco(images=[{"id": 7}]), "image 7 has no file_name"),
        (coco(images=[{"id": 7, "file_name": n} for n in "ab"]), "have the id 7"),
        (coco(images=[{"id": n, "file_name": f"{n}/a.jpg"} for n in (7, 8)]), "both 7/a.jpg and"),
        (coco(categories=[{"id": 10}]), "category 10 has no name"),
        (coco(annotation={"bbox": [1, 2, 3]}), r"not \[x, y, width, height\]"),
        (coco(annotation={"bbox": [1, 2, 3, None]}), "not finite"),
        (coco(annotation={"bbox": None, "segmentation": {"counts": "x"}}), "is empty"),
        (coco().replace("dog", "café").encode("cp1252"), "UTF-8"),
    ],
)
def test_refusals_name_file_and_cause(tree, content, cause):
    with pytest.raises(InputError, match=rf"x\.json: .*{cause}"):
        load_dataset(tree({"x.json": content, "a.jpg": None}) / "x.json")
