from itertools import combinations

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from PIL import Image

from ilod.report import lettering
from ilod.report.drawing import _place, class_colour, contact_sheet, draw, draw_instances

BLACK = np.zeros((100, 200, 3), np.uint8)


def test_box_has_its_class_colour_and_the_input_is_untouched():
    image = draw(BLACK, [[20, 30, 80, 90]], [1], [0.5], class_names=["a", "b"])
    for place in (20, 60), (80, 60), (50, 90):
        assert image.getpixel(place) == class_colour(1)
    assert image.getpixel((50, 60)) == (0, 0, 0)
    assert not BLACK.any()


def test_missed_box_has_gaps():
    image = draw(BLACK, [[20, 30, 99, 90]], [0], class_names=["a"], dashed=[True])
    assert np.asarray(image)[90, 20:100].any(1).mean() == 0.5


def test_min_side_enlarges_boxes_with_the_image_and_never_shrinks():
    image = draw(BLACK, [[20, 30, 80, 90]], [0], class_names=["a"], min_side=300)
    assert image.size == (600, 300)
    assert image.getpixel((60, 180)) == class_colour(0)
    assert np.array_equal(draw(BLACK, [], [], [], class_names=[], min_side=50), BLACK)


def test_name_stays_in_the_image_when_its_box_does_not():
    image = draw(BLACK, [[500, -9, 199, -20]], [0], class_names=["name"])
    assert np.asarray(image)[:10, 180:].any(2).all()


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
    sheet = contact_sheet([[red, blue], [blue]], ["a long title", "猫"])
    counts = {colour: count for count, colour in sheet.getcolors(1000)}
    assert (counts[255, 0, 0], counts[0, 0, 255]) == (600, 800)
    assert contact_sheet([[red, blue]]).size == (6 + 30 + 6 + 10 + 6, 6 + 40 + 6)


def test_masks_are_tinted_and_confident_keypoints_are_dotted():
    mask = torch.zeros(1, 100, 200, dtype=torch.bool)
    mask[0, 50:60, 50:60] = True
    instances = Instances(
        (100, 200),
        pred_boxes=Boxes(torch.tensor([[20.0, 30, 180, 90]])),
        pred_classes=torch.tensor([1]),
        scores=torch.tensor([0.9]),
        pred_masks=mask,
        pred_keypoints=torch.tensor([[[100, 70, 0.9], [150, 70, 0.01]]]),
    )
    image = draw_instances(BLACK, instances, ["a", "b"])
    assert np.allclose(image.getpixel((55, 55)), 0.45 * np.array(class_colour(1)), atol=1)
    assert (image.getpixel((100, 70)), image.getpixel((150, 70))) == (class_colour(1), (0, 0, 0))
    assert np.array_equal(draw_instances(BLACK, instances[:0], ["a", "b"]), BLACK)


def test_names_cover_neither_each_other_nor_small_objects():
    boxes = [[60, 50, 90, 80], [64, 52, 94, 82], [70, 36, 82, 48]]
    sizes = [lettering.letter("name", 9).size] * 3
    tags = []
    for size, box in zip(sizes, boxes, strict=True):
        tags.append(_place(size, box, (200, 100), boxes, tags))
    overlap = pairwise_iou(*(Boxes(torch.tensor(x)) for x in (tags, tags + boxes[2:])))
    assert overlap.fill_diagonal_(0).sum() == 0
    assert _place(sizes[0], boxes[0], (200, 100), boxes[:1], [])[::3] == (60, 50)
