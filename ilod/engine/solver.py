"""The optimizer and the learning-rate schedule of a config."""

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

from ..settings import changed

__all__ = ["build_lr_scheduler", "build_optimizer"]


def build_optimizer(cfg: CfgNode, model: nn.Module) -> Optimizer:
    """Detectron2's parameter groups under PyTorch's fused kernels, which a CUDA graph can hold."""
    solver = cfg.SOLVER
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    options = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY, "fused": True}
    if cfg.ILOD.SOLVER.OPTIMIZER == "adamw":
        on_gpu = next(model.parameters()).is_cuda
        return maybe_add_gradient_clipping(cfg, torch.optim.AdamW)(
            groups, capturable=on_gpu, **options
        )
    return maybe_add_gradient_clipping(cfg, torch.optim.SGD)(
        groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, **options
    )


def build_lr_scheduler(cfg: CfgNode, optimizer: Optimizer) -> Any:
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
    start: float
    warmup: float
    decay: float

    def __call__(self, where: float) -> float:
        rising = self.start + (1 - self.start) * where / self.warmup if where < self.warmup else 1.0
        return min(rising, (1 - where) / self.decay)
