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


@pytest.mark.parametrize(
    ("settings", "is_spared"),
    [
        ([], True),
        (["SOLVER.MAX_ITER", 500], True),
        (["ILOD.METHOD", "faster_ilod"], False),
        (["ILOD.COMPLETION.CACHED", 0], False),
        (["ILOD.COMPLETION.SURVEYED", 0], False),
        (["MODEL.BACKBONE.FREEZE_AT", 2], False),
        (["MODEL.ROI_HEADS.NAME", "CascadeROIHeads"], False),
    ],
)
def test_a_cpu_is_spared_a_large_backbone_only_if_cached_regions_make_up_for_it(
    settings, is_spared
):
    cfg = for_adding(tiny.config(values={"INPUT.MIN_SIZE_TEST": 600}), CPU + settings)
    found = cfg.MODEL.BACKBONE.FREEZE_AT, cfg.SOLVER.BASE_LR, cfg.ILOD.COMPLETION.CACHED > 0
    assert found == ((5, 0.002, True) if is_spared else (2, 0.0002, False))


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        (["SOLVER.MAX_ITER", 2], 0.00008),
        (["SOLVER.MAX_ITER", 10], 0.0004),
        (["SOLVER.MAX_ITER", 50], 0.002),
        (["SOLVER.MAX_ITER", 10, "SOLVER.BASE_LR", 0.001], 0.001),
    ],
)
def test_a_short_run_on_cached_regions_gets_a_lower_learning_rate(settings, rate):
    cfg = for_adding(tiny.config(values={"INPUT.MIN_SIZE_TEST": 600}), CPU + settings)
    assert pytest.approx(rate) == cfg.SOLVER.BASE_LR
