import pytest

from ilod import InputError
from ilod.data import Splits, find_splits, load_dataset

CAT = [("cat", 10, 5, 30, 25)]


def xml(*objects, size=(100, 50), filename="old name.jpg"):
    body = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1 in objects or [("cat", 11, 6, 30, 25)]
    )
    sizes = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>{filename}</filename>{sizes}\n{body}</annotation>"


def devkit(prefix="", **splits):
    files = {f"{prefix}ImageSets/Main/{name}.txt": "\n".join(ids) for name, ids in splits.items()}
    for name in "abc":
        files[f"{prefix}Annotations/{name}.xml"] = xml()
        files[f"{prefix}JPEGImages/{name}.jpg"] = None
    return files


def kinds(dataset):
    return [problem.kind for problem in dataset.problems]


@pytest.mark.parametrize(
    ("splits", "train", "val"),
    [
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c"}, "train", "val"),
        ({"train": "a", "trainval": "ab", "test": "c"}, "trainval", "test"),
        ({"val": "b", "trainval": "ab", "test": "c"}, "trainval", None),
        ({"train": "ab", "val": "bc"}, "train", None),
        ({"train": "ab", "val": ""}, "train", None),
        ({"default": "ab", "Validation": "c"}, "default", "Validation"),
        ({"test": "abc"}, "test", None),
        ({"day": "a", "night": "b"}, None, None),
    ],
)
def test_default_splits_never_overlap(tree, splits, train, val):
    found = find_splits(tree(devkit(**splits)))
    assert (found.names, found.train, found.val) == (sorted(splits), train, val)


@pytest.mark.parametrize(
    ("path", "ids"),
    [
        ("", "ab"),
        ("VOCdevkit", "ab"),
        ("VOCdevkit/VOC2007/Annotations", "ab"),
        ("VOCdevkit/VOC2007/JPEGImages", "ab"),
        ("VOCdevkit/VOC2007/ImageSets/Main/val.txt", "c"),
    ],
)
def test_paths_that_people_give(tree, path, ids):
    root = tree(devkit("VOCdevkit/VOC2007/", train="ab", val="c"))
    dataset = load_dataset(root / path)
    assert [record["image_id"] for record in dataset.records] == list(ids)
    assert (dataset.root, dataset.problems) == (root / "VOCdevkit/VOC2007", [])


def test_two_datasets_are_not_guessed_between(tree):
    root = tree(devkit("VOC2007/", train="a") | devkit("VOC2012/", train="a"))
    with pytest.raises(InputError, match=r"give one: .*VOC2007, .*VOC2012"):
        load_dataset(root)


def test_unknown_split_lists_the_real_ones_but_not_per_class_files(tree):
    root = tree(devkit(train="ab", val="c", cat_train=["a  1", "b -1"]))
    with pytest.raises(InputError, match=r"no split 'test'. Splits found: train, val\.$"):
        load_dataset(root, "test")


@pytest.mark.parametrize(
    "listing",
    [
        "a\r\nb\r\n".encode("utf-16"),
        "A.JPG\rb.jpg",
        "C:\\voc\\JPEGImages\\a.jpg\n./JPEGImages/b.jpg",
        "# ids\n a \n\nb\t",
        "a\t1\nb,-1",
    ],
)
def test_split_file_spellings(tree, listing):
    root = tree(devkit(val="c") | {"ImageSets/Main/train.txt": listing})
    assert [record["image_id"] for record in load_dataset(root).records] == ["a", "b"]


def test_ids_that_end_like_flags(tree, boxes):
    files = {"ImageSets/Main/train.txt": "a 1", "Annotations/a 1.xml": xml()}
    root = tree(devkit() | files | {"JPEGImages/a 1.png": None})
    dataset = load_dataset(root)
    assert boxes(dataset) == {"JPEGImages/a 1.png": CAT}
    assert kinds(dataset) == ["annotation in no split"] * 3


@pytest.mark.parametrize(
    ("annotation", "image", "own"),
    [
        ("{}/a.xml", "{}/a.jpg", "valid"),
        ("{}/annotations/a.xml", "{}/images/a.jpg", "valid"),
        ("annotations/{}/a.xml", "images/{}/a.jpg", "images/valid"),
    ],
)
def test_split_folders(tree, boxes, annotation, image, own):
    for split in ("train", "valid"):
        root = tree({annotation.format(split): xml(), image.format(split): None})
    assert find_splits(root) == Splits(["train", "valid"], "train", "valid")
    assert boxes(load_dataset(root)) == {image.format("train"): CAT}
    assert boxes(load_dataset(root, "val")) == {image.format("valid"): CAT}
    assert boxes(load_dataset(root / own)) == {image.format("valid"): CAT}


def test_cvat_ids_with_folders(tree, boxes):
    files = {"Annotations/cam/a.xml": xml(), "JPEGImages/cam/a.PNG": None}
    dataset = load_dataset(tree(files | {"ImageSets/Main/default.txt": "cam/a"}))
    assert boxes(dataset) == {"JPEGImages/cam/a.PNG": CAT}
    assert (dataset.split, dataset.records[0]["image_id"]) == ("default", "cam/a")


def test_labelimg_batches(tree, boxes):
    files = {
        f"{day}/a.{end}": c for day in ("mon", "tue") for end, c in [("xml", xml()), ("jpg", None)]
    }
    files |= {"mon/._a.xml": b"\0\5", "mon/todo.jpg": None, "tue/notes.xml": "<notes/>"}
    files |= {"tue/empty.xml": "<annotation/>", "tue/empty.jpg": None}
    dataset = load_dataset(tree(files))
    assert boxes(dataset) == {"mon/a.jpg": CAT, "tue/a.jpg": CAT, "tue/empty.jpg": []}
    assert [record["image_id"] for record in dataset.records] == ["mon/a", "tue/a", "tue/empty"]
    assert kinds(dataset) == [
        "size taken from picture",
        "file skipped",
        "picture without annotation skipped",
    ]


def test_filename_tag_settles_which_image(tree, boxes):
    files = {"a.xml": xml(filename="a.png"), "a.jpg": None, "a.png": None}
    dataset = load_dataset(tree(files | {"b.xml": xml(filename="D:\\x\\c.jpg"), "c.jpg": None}))
    assert boxes(dataset) == {"a.png": CAT, "c.jpg": CAT}


def test_copied_xml_does_not_take_another_image(tree):
    files = {"a.xml": xml(filename="a.jpg"), "a.jpg": None, "b.xml": xml(filename="a.jpg")}
    with pytest.raises(InputError, match=r"b\.jpg: image file not found"):
        load_dataset(tree(files))


def test_repairs_are_listed(tree, boxes):
    annotation = xml(
        ("Zebra", 30, 25, 11, 6),
        ("zebra ", 91, 41, 120, 60),
        ("ant", 200, 1, 210, 9),
        ("ant", 5, 5, 5, 5),
        ("ant", "5,0", 5, 5, 5),
    )
    dataset = load_dataset(tree({"a.xml": annotation, "a.jpg": None}))
    assert dataset.class_names == ["ant", "Zebra"]
    assert boxes(dataset)["a.jpg"] == [
        ("Zebra", 10, 5, 30, 25),
        ("Zebra", 90, 40, 100, 50),
        *[("ant", 4, 4, 5, 5)] * 2,
    ]
    assert kinds(dataset) == [
        "classes merged",
        "box corners swapped",
        "box clipped",
        "empty box skipped",
        "duplicate box kept",
    ]


@pytest.mark.parametrize(
    "content",
    [
        xml(("café", 11, 6, 30, 25)).encode("utf-16"),
        xml(("cafe\u0301", 11, 6, 30, 25)).replace("<annotation", '<annotation xmlns="urn:x"'),
        ('<?xml version="1.0" encoding="cp1252"?>' + xml(("café", 11, 6, 30, 25))).encode("cp1252"),
        '\n<?xml version="1.0"?>' + xml(("café", " 11.0 ", 6, 30, 25)).replace("xmin", "XMin"),
    ],
)
def test_xml_spellings(tree, boxes, content):
    assert boxes(load_dataset(tree({"a.xml": content, "a.jpg": None}))) == {
        "a.jpg": [("café", 10, 5, 30, 25)]
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "malformed"),
        (xml(("café", 1, 1, 9, 9)).encode("cp1252"), "UTF-8"),
        (xml(size=(200, 100)), "size 200x100 is given .* which is 100x50"),
        (xml(("cat", 1, 1, 40, 90), size=(50, 100)), "resized or turned"),
        (xml(("cat", "1,234", 1, 9, 9)), "xmin of object 1 is not a finite number"),
        (xml().replace("ymax", "bottom"), "ymax of object 1 is missing"),
        (xml((" ", 1, 1, 9, 9)), "object 1 has no <name>"),
        (xml().replace("bndbox", "polygon"), "object 1 has no <bndbox>"),
        (xml().replace("object", "item"), "not in <object>"),
        (xml().replace("<name>", "<difficult>maybe</difficult><name>"), "expected 0 or 1"),
        ("<annotations><image/></annotations>", "CVAT's own XML"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "name.txt">]>' + xml(("&x;", 1, 1, 9, 9)), "entity"),
    ],
)
def test_refusals_name_file_and_cause(tree, content, cause):
    with pytest.raises(InputError, match=rf"a\.xml: .*{cause}"):
        load_dataset(tree({"a.xml": content, "a.jpg": None, "name.txt": "cat"}))


def test_normalised_boxes_are_refused(tree):
    with pytest.raises(InputError, match="give boxes in pixels"):
        load_dataset(tree({"a.xml": xml(("cat", 0.1, 0.1, 0.5, 0.5)), "a.jpg": None}))


def test_missing_image_needs_a_stated_size(tree):
    root = tree({"Annotations/a.xml": xml(size=(640, 480))})
    (record,) = load_dataset(root, require_images=False).records
    assert (record["file_name"], record["width"]) == (f"{root}/JPEGImages/a.jpg", 640)
    with pytest.raises(InputError, match="image file not found"):
        load_dataset(tree({"Annotations/a.xml": xml(size=(0, 0))}), require_images=False)


@pytest.mark.parametrize(
    ("path", "cause"), [("gone", "no such"), ("photos", "no dataset found"), ("a.zip", "Unpack")]
)
def test_not_a_dataset(tree, path, cause):
    root = tree(devkit(train="a") | {"photos/a.jpg": None, "a.zip": "PK"})
    with pytest.raises(InputError, match=f"{path}: .*{cause}"):
        load_dataset(root / path)
