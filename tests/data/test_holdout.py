import random
from collections import Counter

import pytest

from ilod import InputError
from ilod.data.holdout import hold_out
from ilod.data.identity import source_image


def record(name, *classes, difficult=0):
    annotations = [{"category_id": c, "difficult": difficult} for c in classes]
    return {"file_name": name, "annotations": annotations}


def counts(records):
    return Counter(a["category_id"] for r in records for a in r["annotations"])


def names(records):
    return [r["file_name"].rpartition("/")[2] for r in records]


def test_source_image():
    digest = "2f319e949748145fb22dcb52bb325a0c"
    for name in ("a.png", f"a_png.rf.{digest}.jpg", f"a_png-rf-{digest}_jpg.rf.{digest}.jpg"):
        assert source_image(f"/d/{name}") == "/d/a.png"
    assert source_image("/d/surf.rf-1.jpg") == "/d/surf.rf-1.jpg"


def test_each_class_and_the_background_give_their_share():
    groups = [[0]] * 70 + [[1]] * 20 + [[]] * 10
    records = [record(f"/d/{i}.jpg", *classes) for i, classes in enumerate(groups)]
    train, val = hold_out(records, 0.2, 0)
    assert (len(train), len(val), counts(val)) == (80, 20, {0: 14, 1: 4})
    assert sorted(names(train + val)) == sorted(names(records))


def test_only_the_seed_decides():
    records = [record(f"/d/{i}.jpg", i % 3, i % 7) for i in range(100)]
    moved = [r | {"file_name": "/elsewhere" + r["file_name"]} for r in records]
    random.Random(0).shuffle(moved)
    val = names(hold_out(records, 0.2, 1)[1])
    assert names(hold_out(moved, 0.2, 1)[1]) == val != names(hold_out(records, 0.2, 2)[1])


@pytest.mark.parametrize("share", [0.01, 0.99])
@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_that_share_images_are_on_both_sides(share, seed):
    # Class i is in images i - 1 and i, so the sides must alternate. 0 and 29 have one image.
    train, val = hold_out([record(f"{i}.jpg", i, i + 1) for i in range(29)], share, seed)
    assert (set(counts(train)), set(counts(val))) == (set(range(30)), set(range(1, 29)))


def test_training_wins_where_both_sides_are_impossible():
    train, val = hold_out([record("a", 0, 1), record("b", 1, 2), record("c", 2, 0)], 0.5, 0)
    assert (set(counts(train)), len(val)) == ({0, 1, 2}, 1)


def test_copies_stay_together_and_count_once():
    records = [record(f"{i}_jpg.rf.{copy}.jpg", int(i == 0)) for i in range(10) for copy in "abc"]
    train, val = hold_out(records, 0.3, 0)
    assert (len(val), counts(train)[1]) == (9, 3)
    assert not {name[0] for name in names(train)} & {name[0] for name in names(val)}


def test_a_difficult_box_is_not_a_training_image():
    records = [record("easy", 0), *(record(f"{i}", 0, difficult=1) for i in range(9))]
    assert all("easy" in names(hold_out(records, 0.9, seed)[0]) for seed in range(5))


def test_edges():
    assert hold_out([], 0.2, 0) == ([], [])
    assert hold_out([record("a", 0)], 0.9, 0) == ([record("a", 0)], [])
    with pytest.raises(InputError, match="between 0 and 1"):
        hold_out([], 20, 0)
