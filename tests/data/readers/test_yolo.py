import pytest

from ilod import InputError
from ilod.data import find_splits, load_dataset

CAT = [("cat", 10, 5, 30, 25)]
ROW = "1 0.2 0.3 0.2 0.4\n"
NAMES = "names: [dog, cat]\n"


def single(row=ROW, config=NAMES):
    return {"data.yaml": f"train: images\n{config}", "images/a.jpg": None, "labels/a.txt": row}


@pytest.mark.parametrize(
    ("image", "label", "files"),
    [
        (
            "images/{}/a.jpg",
            "labels/{}/a.txt",
            {
                "pets.yaml": "path: ../sets/pets\ntrain: images/train\nval: [images/valid]\ntest:\n"
                "names:\n  1: cat\n  0: dog\ndownload: x"
            },
        ),
        (
            "{}/images/a.jpg",
            "{}/labels/a.txt",
            {
                "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
                + NAMES
            },
        ),
        (
            "images/{}/a.jpg",
            "labels/{}/a.txt",
            {
                "data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt\n" + NAMES,
                "Train.txt": "data/images/train/a.jpg",
                "Validation.txt": ".\\images\\valid\\a.jpg\r\n",
            },
        ),
        (
            "obj_{}_data/a.jpg",
            "obj_{}_data/a.txt",
            {
                "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\n"
                "names = data/obj.names\nbackup = backup/",
                "obj.names": "dog\ncat\n",
                "train.txt": "data/obj_train_data/a.jpg",
                "valid.txt": "data/obj_valid_data/a.jpg",
            },
        ),
        ("images/{}/a.jpg", "labels/{}/a.txt", {"classes.txt": "dog\ncat"}),
    ],
    ids=["ultralytics", "roboflow", "cvat", "darknet", "no-config"],
)
def test_layouts(tree, boxes, image, label, files):
    for split in ("train", "valid"):
        root = tree(files | {image.format(split): None, label.format(split): ROW})
    splits = find_splits(root)
    assert len(splits.names) == 2
    assert load_dataset(root).class_names == ["dog", "cat"]
    assert boxes(load_dataset(root)) == {image.format("train"): CAT}
    assert boxes(load_dataset(root, splits.val)) == {image.format("valid"): CAT}
    if "obj.data" not in files:
        own = (root / image.format("valid")).parent
        assert boxes(load_dataset(own)) == {image.format("valid"): CAT}


def test_labelimg_folder(tree, boxes):
    files = {"classes.txt": "dog\ncat\n", "a.jpg": None, "a.txt": ROW, "b.png": None, "c.txt": ROW}
    dataset = load_dataset(tree(files))
    assert boxes(dataset) == {"a.jpg": CAT, "b.png": []}
    assert [(problem.file[-5:], problem.kind) for problem in dataset.problems] == [
        ("b.png", "no label file"),
        ("c.txt", "annotation without picture skipped"),
    ]


@pytest.mark.parametrize(
    "row",
    [
        "1\t0.2\t0.3\t0.2\t0.4",
        "1,0.2,0.3,0.2,0.4",
        "1, 0.2, 0.3, 0.2, 0.4",
        "1;0,2;0,3;0,200;0,4",
        "# boxes\n\n1.0  2e-1 .3 0.2 0.4 ",
        "1 0.2 0.3 0.2 0.4 0.93",
        "1 0.1 0.1 0.3 0.1 0.3 0.5 0.1 0.5",
        ROW.encode("utf-16"),
        ROW.encode("utf-8-sig"),
    ],
)
def test_row_spellings(tree, boxes, row):
    assert boxes(load_dataset(tree(single(row)))) == {"images/a.jpg": CAT}


def test_keypoints_are_not_a_polygon(tree, boxes):
    files = single("1 0.2 0.3 0.2 0.4 0.9 0.9", NAMES + "kpt_shape: [1, 2]")
    assert boxes(load_dataset(tree(files))) == {"images/a.jpg": CAT}


def test_names_stay_text(tree):
    dataset = load_dataset(tree(single(config="names: [no, 007, 1.10, NO, 猫]")))
    assert dataset.class_names == ["no", "007", "1.10", "猫"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (single("2 0.2 0.3 0.2 0.4"), r"a\.txt: line 1 has class '2'"),
        (single("\ncat 0.2 0.3 0.2 0.4"), r"a\.txt: line 2 has class 'cat'"),
        (single("1 20 15 20 20"), r"a\.txt: line 1 is in pixels"),
        (single("1 0.2 0.3"), r"a\.txt: line 1 is neither"),
        (single(config="names: [a, b"), r"data\.yaml: malformed YAML"),
        (single(config="nc: 2"), r"data\.yaml: `names` must list"),
        (single(config=NAMES + "nc: 3"), r"data\.yaml: nc is 3, but there are 2 names"),
        ({"data.yaml": "train: gone\n" + NAMES}, r"data\.yaml: gone not found"),
        ({"data.yaml": "train: .\n" + NAMES, "a.jpg": None}, "no image has a label file"),
        (
            {"data.yaml": "train: t.txt\n" + NAMES, "t.txt": "a.jpg"},
            r"t\.txt: image file not found",
        ),
        ({"classes.txt": "dog\n\ncat", "a.jpg": None}, r"classes\.txt: a blank line"),
    ],
)
def test_refusals_name_file_and_cause(tree, files, message):
    with pytest.raises(InputError, match=message):
        load_dataset(tree(files))
