"""The optimizer and the learning-rate schedule of a config."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import LRMultiplier, get_default_optimizer_params
from detectron2.solver import build_lr_scheduler as build_stock_scheduler
from detectron2.solver.build import maybe_add_gradient_clipping
from fvcore.common.param_scheduler import ParamScheduler
from torch import nn
from torch.optim import Optimizer

from ..config.keys import changed
from ..data.catalog import get_records
from ..data.repeats import repeats
from .muon import Muon

__all__ = ["build_lr_scheduler", "build_optimizer", "for_increment", "scheduled"]

# AdamW's steps do not depend on the size of a weight, and ImageNet ResNets differ tenfold in that:
# 0.25 RMS for timm's a1, 0.02 for torchvision's.
_LARGE_WEIGHTS = 0.24
_OUTPUT_LAYER = re.compile(r"predictor|objectness_logits|anchor_deltas|score_lowres")
_HEAD = re.compile(r"(proposal_generator|roi_heads)\.")
_RESNET = re.compile(r".*\.res\d\..*(conv\d|shortcut)\.weight")


def build_optimizer(cfg: CfgNode, model: nn.Module) -> Optimizer:
    """Build SGD or AdamW on Detectron2's parameter groups, fused so that a graph can hold it."""
    solver = cfg.SOLVER
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    if (rate := getattr(getattr(model, "method", None), "head_rate", 1)) != 1:
        names = model.named_parameters()
        heads = {x for name, x in names if _HEAD.match(name) and not _RESNET.fullmatch(name)}
        groups = _with_factor(groups, heads, rate)
    options = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY, "fused": True}
    if cfg.ILOD.SOLVER.OPTIMIZER == "muon":
        outputs = {x for name, x in model.named_parameters() if _OUTPUT_LAYER.search(name)}
        kind = maybe_add_gradient_clipping(cfg, Muon)
        return kind(groups, outputs=outputs, betas=(0.9, 0.99), **options)
    if cfg.ILOD.SOLVER.OPTIMIZER == "adamw":
        on_gpu = next(model.parameters()).is_cuda
        return maybe_add_gradient_clipping(cfg, torch.optim.AdamW)(
            _scaled_to_resnet(groups, model), capturable=on_gpu, **options
        )
    return maybe_add_gradient_clipping(cfg, torch.optim.SGD)(
        groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, **options
    )


def _scaled_to_resnet(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Give the ResNet's convolutions a learning rate in proportion to their size, if small."""
    resnet = {weight for name, weight in model.named_parameters() if _RESNET.fullmatch(name)}
    if not resnet:
        return groups
    size = torch.stack([weight.detach().square().mean().sqrt() for weight in resnet]).median()
    return _with_factor(groups, resnet, min(round(float(size) / _LARGE_WEIGHTS, 3), 1.0))


def _with_factor(
    groups: list[dict[str, Any]], weights: set[nn.Parameter], factor: float
) -> list[dict[str, Any]]:
    """Split the groups, so that the learning rate of some weights is multiplied by `factor`."""
    return [
        group | {"params": own, "lr": group["lr"] * (factor if is_chosen else 1)}
        for group in groups
        for is_chosen in (False, True)
        if (own := [weight for weight in group["params"] if (weight in weights) == is_chosen])
    ]


def scheduled(cfg: CfgNode) -> CfgNode:
    """Return the config with ILOD.SOLVER.EPOCHS turned into SOLVER.MAX_ITER for its data."""
    if (epochs := cfg.ILOD.SOLVER.EPOCHS) <= 0:
        return cfg
    images = sum(sum(repeats(get_records(name, cfg.MODEL.MASK_ON))) for name in cfg.DATASETS.TRAIN)
    wanted = max(round(epochs * images / cfg.SOLVER.IMS_PER_BATCH), cfg.ILOD.SOLVER.MIN_ITER)
    return changed(
        cfg, {"SOLVER.MAX_ITER": min(wanted, cfg.SOLVER.MAX_ITER), "ILOD.SOLVER.EPOCHS": 0.0}
    )


def for_increment(cfg: CfgNode) -> CfgNode:
    """Return the config with ILOD.INCREMENT in place of the base step's solver settings."""
    increment = cfg.ILOD.INCREMENT
    values = {f"SOLVER.{key}": increment[key] or cfg.SOLVER[key] for key in ("BASE_LR", "MAX_ITER")}
    values["ILOD.SOLVER.MIN_ITER"] = increment.MIN_ITER or cfg.ILOD.SOLVER.MIN_ITER
    return changed(cfg, values | {"ILOD.SOLVER.EPOCHS": increment.EPOCHS})


def build_lr_scheduler(cfg: CfgNode, optimizer: Optimizer) -> Any:
    """Build Detectron2's scheduler or, if ILOD.SOLVER.DECAY_SHARE is set, a linear decay."""
    solver, share = cfg.SOLVER, cfg.ILOD.SOLVER.DECAY_SHARE
    if share <= 0:
        # Detectron2 refuses a decay at MAX_ITER itself, which a shortened run easily asks for.
        steps = tuple(step for step in solver.STEPS if step < solver.MAX_ITER)
        return build_stock_scheduler(changed(cfg, {"SOLVER.STEPS": steps}), optimizer)
    warmup = min(solver.WARMUP_ITERS / solver.MAX_ITER, 1 / 8)
    shape = _Trapezoid(solver.WARMUP_FACTOR, warmup, share)
    return LRMultiplier(optimizer, shape, solver.MAX_ITER)


@dataclass
class _Trapezoid(ParamScheduler):
    """A linear warm-up from `start`, a plateau and a linear decay, by shares of the run."""

    start: float
    warmup: float
    decay: float

    def __call__(self, where: float) -> float:
        rising = self.start + (1 - self.start) * where / self.warmup if where < self.warmup else 1.0
        return min(rising, (1 - where) / self.decay)
