"""Training settings that work without tuning, chosen from the model and the machine."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.keys import changed
from ..config.loading import SHIPPED, load_config, make_iterations_exact, override
from ..engine.solver import for_increment
from ..errors import InputError
from ..methods import Completion, get_method
from ..utils.devices import chosen_device

__all__ = ["PRESETS", "for_adding", "for_few_images", "for_training"]

PRESETS = {name: f"recipes/{name}.yaml" for name in ("frozen", "small", "base")}
_SMALL_SIDE = 400  # Up to this short side, a model trains on a CPU as it would on a GPU.
_FEW, _VERY_FEW = 128, 24  # Up to so many images, the backbone is frozen, and objects are pasted.
# A CPU gains more from training the box head on cached regions of many images than from training a
# large backbone on a few. Once that is frozen, it runs only once for the teacher and the student.
_SPARING_A_CPU = {
    "MODEL.BACKBONE.FREEZE_AT": 5,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
    "SOLVER.MAX_ITER": 150,
    "SOLVER.BASE_LR": 0.002,  # For res5. Batches from so many images bear ten times the usual rate.
    "ILOD.DISTILL.ROI_CANDIDATES": 32,
    "ILOD.DISTILL.EMBEDDING_WEIGHT": 3.0,
    "ILOD.DISTILL.REHEARSAL_WEIGHT": 0.4,
    "ILOD.COMPLETION.SURVEYED": 1200,
    "ILOD.COMPLETION.CACHED": 112,
    "ILOD.COMPLETION.HEAD_RATE": 0.05,
    "ILOD.COMPLETION.REHEARSED": 12,
}
# A shorter run has too little warm-up for that learning rate, and gets its share of it.
_FULL_RATE_ITERATIONS = 50


def for_training(preset: str | None, settings: Sequence[Any]) -> CfgNode:
    """Return the config of `ilod train`: a preset, with the user's keys and values on top."""
    preset = preset or "frozen"
    if preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Choose {' or '.join(PRESETS)}.")
    cfg = load_config(SHIPPED / PRESETS[preset], ["MODEL.DEVICE", chosen_device(settings)])
    return _with_settings(_fit_to_machine(cfg, cpu_iterations=2000), settings)


def for_adding(model: CfgNode, settings: Sequence[Any]) -> CfgNode:
    """Return the config of `ilod add`: the model's own, with a preset's training settings.

    The presets use AdamW, which adapts to the scale of a checkpoint's weights.

    Args:
        model: the old model's config, whose inference settings stay.
        settings: the user's config keys and values in turn, which override everything.
    """
    model = _with_settings(model.clone(), settings)
    use_small = _is_small(model) or chosen_device(settings) == "cpu"
    preset = "frozen" if _is_frozen(model) else "small" if use_small else "base"
    recipe = for_increment(load_config(SHIPPED / PRESETS[preset]))
    short, rpn, heads = model.INPUT.MIN_SIZE_TEST, model.MODEL.RPN, model.MODEL.ROI_HEADS
    values = {section: recipe[section] for section in ("SOLVER", "DATALOADER", "ILOD")}
    values |= {
        "MODEL.DEVICE": chosen_device(settings),
        "MODEL.BACKBONE.FREEZE_AT": max(model.MODEL.BACKBONE.FREEZE_AT, 2),
        "MODEL.RPN.PRE_NMS_TOPK_TRAIN": min(rpn.PRE_NMS_TOPK_TRAIN, 6000),
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": min(rpn.POST_NMS_TOPK_TRAIN, 1000),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": min(heads.BATCH_SIZE_PER_IMAGE, 192),
        "INPUT.MIN_SIZE_TRAIN": (short if _is_frozen(model) else round(0.75 * short), short),
        "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range",
        "INPUT.MAX_SIZE_TRAIN": model.INPUT.MAX_SIZE_TEST,
        "INPUT.CROP.ENABLED": False,
        "TEST.EVAL_PERIOD": 0,
        "TEST.EXPECTED_RESULTS": [],
        "TEST.PRECISE_BN.ENABLED": False,
        "VIS_PERIOD": 0,
        "SEED": 0,
    }
    cfg = _fit_to_machine(changed(model, values), cpu_iterations=200)
    is_slow = cfg.MODEL.DEVICE == "cpu" and not _is_small(cfg) and not _is_frozen(cfg)
    if is_slow and _caches(spared := _with_settings(changed(cfg, _SPARING_A_CPU), settings)):
        spared.SOLVER.BASE_LR *= min(spared.SOLVER.MAX_ITER / _FULL_RATE_ITERATIONS, 1)
        return _with_settings(spared, settings)
    return _with_settings(cfg, settings)


def for_few_images(cfg: CfgNode, count: int, settings: Sequence[Any]) -> CfgNode:
    """Fit the config of `ilod add` to a ResNet that is to learn from `count` labelled images.

    A backbone that trains on a few learns to see all objects as new ones, and takes half the time.
    A few images also show little of what the new classes are not, so rehearsal stays closer.
    """
    if not _completes(cfg) or _is_frozen(cfg) or not 0 < count <= _FEW:
        return cfg
    values = {
        "MODEL.BACKBONE.FREEZE_AT": 5,
        "ILOD.COMPLETION.LEAST_SHIFT": 0.35,
        "ILOD.COMPLETION.PASTE": 0.5 * (count <= _VERY_FEW),
    }
    return _with_settings(changed(cfg, values), settings)


def _completes(cfg: CfgNode) -> bool:
    return issubclass(get_method(cfg.ILOD.METHOD), Completion)


def _caches(cfg: CfgNode) -> bool:
    """Whether cached regions would train the whole box head, and the user wants nothing more."""
    own, is_cascade = cfg.ILOD.COMPLETION, cfg.MODEL.ROI_HEADS.NAME == "CascadeROIHeads"
    is_allowed = own.CACHED and own.SURVEYED and cfg.MODEL.BACKBONE.FREEZE_AT >= 5
    return bool(_completes(cfg) and is_allowed and not is_cascade)


def _is_frozen(cfg: CfgNode) -> bool:
    """Whether the model is so light that it needs no fitting, and has features cached by size."""
    return cfg.MODEL.BACKBONE.NAME == "FrozenViT"


def _is_small(cfg: CfgNode) -> bool:
    return 0 < cfg.INPUT.MIN_SIZE_TEST <= _SMALL_SIDE


def _fit_to_machine(cfg: CfgNode, cpu_iterations: int) -> CfgNode:
    """For large images, choose a batch that fits the GPU, or a schedule that a CPU can finish."""
    values: dict[str, Any] = {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False}
    if not _is_small(cfg) and not _is_frozen(cfg):
        if cfg.MODEL.DEVICE == "cpu":
            values |= {
                "SOLVER.IMS_PER_BATCH": 2,
                "SOLVER.MAX_ITER": cpu_iterations,
                "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
            }
        else:
            gigabytes = torch.cuda.get_device_properties(cfg.MODEL.DEVICE).total_memory / 2**30
            gigabytes_per_image = 1.2 * (cfg.INPUT.MAX_SIZE_TRAIN / 800) ** 2
            fitting = [size for size in (8, 4, 2) if size * gigabytes_per_image < gigabytes]
            values["SOLVER.IMS_PER_BATCH"] = max(fitting, default=1)
    cfg = changed(cfg, values)
    cfg.SOLVER.IMS_PER_BATCH += -cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size()
    return cfg


def _with_settings(cfg: CfgNode, settings: Sequence[Any]) -> CfgNode:
    """Apply the user's settings, in which a number of iterations is meant exactly."""
    override(cfg, settings)
    make_iterations_exact(cfg, settings[::2])
    return cfg
