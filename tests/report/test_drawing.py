from itertools import combinations

import numpy as np
from PIL import Image

from ilod.report import lettering
from ilod.report.drawing import class_colour, contact_sheet, draw

BLACK = np.zeros((100, 200, 3), np.uint8)


def test_box_has_its_class_colour_and_the_input_is_untouched():
    picture = draw(BLACK, [[20, 30, 80, 90]], [1], [0.5], class_names=["a", "b"])
    for place in (20, 60), (80, 60), (50, 90):
        assert picture.getpixel(place) == class_colour(1)
    assert picture.getpixel((50, 60)) == (0, 0, 0)
    assert not BLACK.any()


def test_missed_box_has_gaps():
    picture = draw(BLACK, [[20, 30, 99, 90]], [0], class_names=["a"], dashed=[True])
    assert np.asarray(picture)[90, 20:100].any(1).mean() == 0.5


def test_min_side_enlarges_boxes_with_the_picture_and_never_shrinks():
    picture = draw(BLACK, [[20, 30, 80, 90]], [0], class_names=["a"], min_side=300)
    assert picture.size == (600, 300)
    assert picture.getpixel((60, 180)) == class_colour(0)
    assert np.array_equal(draw(BLACK, [], [], [], class_names=[], min_side=50), BLACK)


def test_name_stays_in_the_picture_when_its_box_does_not():
    picture = draw(BLACK, [[500, -9, 199, -20]], [0], class_names=["name"])
    assert np.asarray(picture)[:10, 180:].any(2).all()


def test_colours_are_distinct():
    colours = [np.array(class_colour(index)) for index in range(80)]
    assert len(set(map(tuple, colours))) == 80
    assert min(np.linalg.norm(a - b) for a, b in combinations(colours[:16], 2)) > 40


def test_names_are_spelled_as_they_are_or_by_code_point():
    def spelled(text):
        return "".join(part for part, _ in lettering.spell(text))

    assert spelled("<b> =1+1 $a$ a/b кот") == "<b> =1+1 $a$ a/b кот"
    assert spelled("a\n") == "a[U+000A]"
    assert spelled("猫") in ("猫", "[U+732B]")
    assert lettering.letter("猫", 16).tobytes() != lettering.letter("犬", 16).tobytes()


def test_sheet_keeps_every_pixel_of_ragged_rows():
    red, blue = Image.new("RGB", (30, 20), "red"), Image.new("RGB", (10, 40), "blue")
    sheet = contact_sheet([[red, blue], [blue]], ["a long title", "猫"], ["one", "two"])
    counts = {colour: count for count, colour in sheet.getcolors(1000)}
    assert (counts[255, 0, 0], counts[0, 0, 255]) == (600, 800)
    assert contact_sheet([[red, blue]]).size == (6 + 30 + 6 + 10 + 6, 6 + 40 + 6)
