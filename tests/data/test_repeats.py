import pytest

from ilod.data.repeats import at_share, by_class, repeats


def images(count, *classes):
    return [{"annotations": [{"category_id": index} for index in classes]}] * count


def test_a_class_in_a_quarter_as_many_images_is_drawn_twice_as_often():
    found = repeats(by_class(images(7, 0) + images(1, 0, 1) + images(1, 1, 1)))
    assert found == pytest.approx([9 / 11] * 7 + [18 / 11] * 2, abs=1e-5)


@pytest.mark.parametrize(("empty", "share"), [(202, 0.1), (1, 1 / 11)])
def test_images_with_no_object_never_crowd_out_the_others(empty, share):
    found = repeats(by_class(images(10, 0) + images(empty)))
    assert sum(found[10:]) / sum(found) == pytest.approx(share, abs=1e-4)
    assert repeats(by_class(images(empty))) == [1] * empty


@pytest.mark.parametrize("count", [1, 5000])
def test_replayed_images_have_their_share_however_many_they_are(count):
    assert sum(repeats(at_share(images(count), images(30, 0), 0.25))) == pytest.approx(10, abs=0.01)
