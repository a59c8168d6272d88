import pytest

import tiny
from ilod.commands.recipes import for_adding, for_few_images

CPU = ["MODEL.DEVICE", "cpu"]


@pytest.mark.parametrize(
    ("count", "settings", "frozen", "pasted"),
    [
        (10, [], 5, 0.5),
        (100, [], 5, 0),
        (500, [], 2, 0),
        (10, ["MODEL.BACKBONE.FREEZE_AT", 3], 3, 0.5),
        (10, ["ILOD.METHOD", "faster_ilod"], 2, 0),
    ],
)
def test_few_images_freeze_a_resnet_unless_the_user_says_otherwise(count, settings, frozen, pasted):
    cfg = for_few_images(for_adding(tiny.config(), CPU + settings), count, settings)
    assert (frozen, pasted) == (cfg.MODEL.BACKBONE.FREEZE_AT, cfg.ILOD.COMPLETION.PASTE)


@pytest.mark.parametrize(("method", "frozen"), [("completion", 5), ("faster_ilod", 2)])
def test_a_cpu_is_spared_a_large_backbone(method, frozen):
    large = tiny.config(values={"INPUT.MIN_SIZE_TEST": 600})
    assert frozen == for_adding(large, [*CPU, "ILOD.METHOD", method]).MODEL.BACKBONE.FREEZE_AT
