"""Copies, neighbouring frames and fixed cameras, made from real photographs."""

import hashlib
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ilod.data import load_dataset
from ilod.data.holdout import hold_out
from ilod.data.identity import content_hash, duplicate_groups, twins
from ilod.data.seen import Seen


@pytest.fixture(scope="module")
def photos(unpacked):
    return load_dataset(unpacked("voc-mini"), "test").records


@pytest.fixture
def save(tmp_path):
    def save(image, name, boxes, classes=None):
        image.save(tmp_path / name, quality=70)
        pairs = zip(boxes, classes or [0] * len(boxes), strict=True)
        return {
            "file_name": str(tmp_path / name),
            "width": image.width,
            "height": image.height,
            "annotations": [{"bbox": list(box), "category_id": index} for box, index in pairs],
        }

    return save


def boxes_of(record):
    return np.array([box["bbox"] for box in record["annotations"]])


def files(records):
    return [record["file_name"] for record in records]


def pan(save, photo, name, frames, step):
    """The frames of a camera that moves by `step` of the photograph's width each time."""
    image = Image.open(photo["file_name"])
    width, height = round(0.8 * image.width), round(0.8 * image.height)
    shifts = [round(frame * step * image.width) for frame in range(frames)]
    return [
        save(image.crop((x, 0, x + width, height)), name(i), boxes_of(photo) - [x, 0, x, 0])
        for i, x in enumerate(shifts)
    ]


def test_the_whole_file_is_hashed_and_a_change_is_noticed(tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(content := bytes(3 * 2**20))
    assert content_hash(path) == hashlib.sha256(content).hexdigest()[:32]
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns + 1
    path.write_bytes(content := content[:-1] + b"x")
    os.utime(path, ns=times)
    assert content_hash(path) == hashlib.sha256(content).hexdigest()[:32]


def test_distinct_photographs_stay_apart(photos):
    assert len(set(duplicate_groups(photos))) == len(photos) == 250
    assert not twins(photos[:150], photos[150:]).any()
    assert not Seen.of(files(photos[:150])).among(photos[150:]).any()


def test_clips_and_copies_stay_on_one_side(photos, save, tmp_path):
    clip_of, records = {}, []
    for clip, photo in enumerate(photos[:20]):
        # Their names give nothing away.
        frames = pan(save, photo, lambda i, clip=clip: f"{20 * i + clip}.jpg", 8, 0.02)
        copy = str(shutil.copy(frames[0]["file_name"], tmp_path / f"copy{clip}.jpg"))
        records += [*frames, frames[0] | {"file_name": copy}]
        clip_of |= dict.fromkeys([*files(frames), copy], clip)
    for seed in range(3):
        train, val = (Counter(map(clip_of.get, files(x))) for x in hold_out(records, 0.15, seed))
        assert list(val.values()) == [9] * 3
        assert not train.keys() & val.keys()


def test_a_single_long_clip_is_cut_into_runs(photos, save):
    frames = pan(save, photos[3], lambda i: f"{i:03d}.jpg", 70, 0.002)
    held = [int(Path(file).stem) for file in files(hold_out(frames, 0.15, 0)[1])]
    assert len(held) == 10
    assert np.count_nonzero(np.diff(held) > 1) <= 1


@pytest.mark.parametrize("change", ["resized", "flipped", "turned", "relabelled"])
def test_altered_copies_are_twins(photos, save, change):
    copies = []
    for index, photo in enumerate(photos[:20]):
        image, boxes = Image.open(photo["file_name"]), boxes_of(photo)
        x0, y0, x1, y1, width = *boxes.T, image.width
        if change == "flipped":
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes = np.c_[width - x1, y0, width - x0, y1]
        elif change == "turned":
            image = image.transpose(Image.Transpose.ROTATE_90)
            boxes = np.c_[y0, width - x1, y1, width - x0]
        else:
            boxes = boxes * 416 / (image.size * 2) if change == "resized" else boxes * 0 + 1
            image = image.resize((416, 416))
        classes = [box["category_id"] for box in photo["annotations"]]
        copies.append(save(image, f"{index}.jpg", boxes, classes))
    expected = [True] * 20 + [False] * 20
    assert twins([*copies, *photos[20:40]], photos[:20]).tolist() == expected
    assert Seen.of(files(photos[:20])).among([*copies, *photos[20:40]]).tolist() == expected


def test_roboflows_copies_are_known_by_their_source_across_folders(photos, save):
    image = Image.open(photos[0]["file_name"])
    turned = save(image.rotate(15), "a_jpg.rf.1.jpg", [])
    other = save(image.rotate(50), "b_jpg.rf.2.jpg", [])
    assert twins([turned, other], [save(image, "a_jpg.rf.3.jpg", [])]).tolist() == [True, False]


@pytest.mark.parametrize("cameras", [0, 1, 4], ids=["plain background", "one", "four"])
def test_fixed_cameras_get_a_validation_split(photos, save, cameras):
    random, records = np.random.default_rng(0), []
    for index in range(80):
        image = Image.new("RGB", (320, 240), "white")
        if cameras:
            image = Image.open(photos[index % cameras]["file_name"]).resize(image.size)
        x, y = random.integers(200, size=2).tolist()
        image.paste(Image.open(photos[100 + index]["file_name"]).resize((36, 36)), (x, y))
        records.append(save(image, f"{index}.jpg", [[x, y, x + 36, y + 36]]))
    assert 12 <= len(hold_out(records, 0.15, 0)[1]) <= 21  # Of four cameras, one.
    assert twins(records[:60], records[60:]).sum() <= 6  # Objects in the same place by chance.
    # Without the seen images' boxes, an object that is in the same place by chance looks seen.
    assert Seen.of(files(records[:60])).among(records[60:]).sum() <= 5
    assert Seen.of(files(records[:60])).among(records[:60]).all()


def test_blank_images_are_not_alike(save):
    blanks = [save(Image.new("RGB", (50, 50), x), f"{x}.png", []) for x in ("red", "blue", "tan")]
    assert duplicate_groups(blanks) == sorted(set(duplicate_groups(blanks)))
    assert not twins(blanks[:2], blanks[2:]).any()


def test_what_must_be_kept_is_never_held_out(photos):
    train, val = hold_out(photos[:100], 0.15, 0, keep=photos[:70])
    assert len(val) >= 15
    assert set(files(photos[:70])) <= set(files(train))


def test_missing_files_are_remembered_by_name():
    seen = Seen.of([f"/gone/train/{i}.jpg" for i in range(10)])

    def among(folder, count):
        return seen.among([{"file_name": f"{folder}/{i}.jpg"} for i in range(count)]).sum()

    assert [among("/moved/train", 3), among("/renamed", 12), among("/moved/valid", 3)] == [3, 10, 0]
