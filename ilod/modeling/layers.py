"""Faster ways to run stock modules, on the modules' own parameters.

FrozenBN is folded into the convolution before it, and what cannot change is folded only once.
A module with no fast form here is called as it is, under autocast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d, ModulatedDeformConv
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import InputError
from .kernels import Geometry, Kernels

__all__ = [
    "Block",
    "Chain",
    "Conv",
    "Layer",
    "Mode",
    "Plain",
    "are_equal",
    "fast_layer",
    "is_frozen",
    "takes_any_layout",
    "undeclared_module",
]

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Mode:
    """How the fast form of a module is to compute."""

    kernels: Kernels
    training: bool  # If not, every weight counts as constant.
    hooked: bool = False  # If so, every module is called as it is, so that its hooks fire.


def fast_layer(module: nn.Module, mode: Mode) -> Layer:
    """Return the fastest form of `module`. A subclass may compute anything, so it has none."""
    kind = type(module)
    if kind is nn.Sequential and not mode.hooked:
        return Chain([fast_layer(child, mode) for child in module.children()])
    convs = (conv for conv in module.modules() if isinstance(conv, nn.Conv2d))
    if not mode.hooked and all(map(_foldable, convs)):
        if kind is Conv2d and isinstance(module.activation, nn.ReLU | None):
            return Conv(module, mode, relu=module.activation is not None)
        if kind is BasicStem:
            return Chain([Conv(module.conv1, mode, relu=True), nn.MaxPool2d(3, 2, 1)])
        if kind in (BasicBlock, BottleneckBlock):
            return Block(module, mode)
    return Plain(module, mode)


def _foldable(conv: nn.Module) -> bool:
    return type(conv) is Conv2d and (conv.norm is None or type(conv.norm) is FrozenBatchNorm2d)


def is_frozen(module: nn.Module) -> bool:
    """Whether training changes nothing in `module`."""
    tracks = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())
    return not tracks and not any(weight.requires_grad for weight in module.parameters())


def are_equal(one: nn.Module, other: nn.Module) -> bool:
    """Whether two modules have the same layers and weights. This waits for the device."""
    weights = zip(one.state_dict().values(), other.state_dict().values(), strict=False)
    return repr(one) == repr(other) and all(torch.equal(a, b) for a, b in weights)


def undeclared_module(module: nn.Module, promise: str) -> nn.Module | None:
    """Find a part of `module` that is not PyTorch's, Detectron2's or ours, and makes no promise.

    Args:
        module: the module to search.
        promise: "capturable" or "channels_last". A class that sets this attribute to True makes the
            promise for its children too, but not for its subclasses.
    """
    if vars(type(module)).get(promise):
        return None
    if not type(module).__module__.startswith(("torch.", "detectron2.", "ilod.")):
        return module
    found = (undeclared_module(child, promise) for child in module.children())
    return next((x for x in found if x is not None), None)


def takes_any_layout(module: nn.Module) -> bool:
    """Whether `module` is known to be right on channels-last tensors.

    Detectron2's deformable convolutions give wrong gradients on them, and a user's code may well
    call `view`.
    """
    return not _is_deformable(module) and undeclared_module(module, "channels_last") is None


def _is_deformable(module: nn.Module) -> bool:
    return any(isinstance(part, DeformConv | ModulatedDeformConv) for part in module.modules())


class Plain:
    """Calls a module as it is, under autocast, and in a memory layout that it can take.

    Args:
        module: the module.
        mode: how to compute.
        call: the method of `module` to call, if not the module itself.
    """

    def __init__(self, module: nn.Module, mode: Mode, call: Callable | None = None) -> None:
        self.call, self.dtype = call or module, mode.kernels.dtype
        self.any_layout, deformable = takes_any_layout(module), _is_deformable(module)
        self.reduced = self.dtype != torch.float32 and not deformable  # They have no bf16 kernels.
        trained = mode.training and deformable
        if trained and any(x.requires_grad and x.is_cpu for x in module.parameters()):
            raise InputError(
                "MODEL.RESNETS.DEFORM_ON_PER_STAGE asks for deformable convolutions, which "
                "Detectron2 can train only on a GPU, and not on a CPU."
            )

    def __call__(self, x: Any) -> Any:
        """Call the module on a tensor, or on a list or dict of tensors."""
        device, x = tree_leaves(x)[0].device.type, tree_map(self._prepare, x)
        # A CUDA graph would go on using cached casts after the weights have changed.
        with torch.autocast(device, torch.bfloat16, enabled=self.reduced, cache_enabled=False):
            y = self.call(x)
        return y.to(self.dtype) if isinstance(y, Tensor) else y

    def _prepare(self, x: Tensor) -> Tensor:
        x = x if self.reduced else x.float()
        return x if self.any_layout else x.contiguous()


class Chain:
    """Runs layers one after another."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        """Return the last layer's output."""
        for one in self.layers:
            x = one(x)
        return x


class Conv:
    """A Detectron2 convolution, with its FrozenBN folded in if it has one.

    Args:
        module: the `Conv2d`.
        mode: how to compute.
        relu: whether a ReLU follows.
    """

    def __init__(self, module: Any, mode: Mode, relu: bool = False) -> None:
        self.module, self.kernels, self.relu = module, mode.kernels, relu
        self.geometry = Geometry(module.stride, module.padding, module.dilation, module.groups)
        self.scale = module.weight.new_ones(module.out_channels)
        self.shift = torch.zeros_like(self.scale)
        if (norm := module.norm) is not None:  # In fp32: some ImageNet variances are 1e-45.
            self.scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            self.shift = norm.bias - norm.running_mean * self.scale
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        with torch.no_grad():
            if not (mode.training and module.weight.requires_grad):
                self._weight = self.weight()
            if not (mode.training and module.bias is not None):
                self._bias = self.bias()

    def weight(self) -> Tensor:
        """Return the folded weight, which is computed anew only if it is being trained."""
        if self._weight is not None:
            return self._weight
        return _Fold.apply(self.module.weight, self.scale.view(-1, 1, 1, 1), self.kernels.dtype)

    def bias(self) -> Tensor:
        """Return the folded bias, which is computed anew only if it is being trained."""
        if self._bias is not None:
            return self._bias
        own = self.module.bias
        return (self.shift if own is None else self.shift + own * self.scale).to(self.kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve an (N, C, H, W) input."""
        if self.relu:
            return self.kernels.conv_relu(x, self.weight(), self.bias(), None, self.geometry)
        return F.conv2d(x, self.weight(), self.bias(), *self.geometry)


class _Fold(torch.autograd.Function):
    """Scale and cast a weight, in one pass each way."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(weight, scale)
        folded = torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last)
        return torch.mul(weight, scale, out=folded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight, scale = ctx.saved_tensors
        return torch.mul(grad, scale, out=torch.empty_like(weight)), None, None


class Block:
    """A residual block. The shortcut's bias is added with the last convolution's."""

    def __init__(self, module: Any, mode: Mode) -> None:
        names = [name for name in ("conv1", "conv2", "conv3") if hasattr(module, name)]
        self.first, *self.middle, self.last = (
            Conv(getattr(module, name), mode, relu=True) for name in names
        )
        self.shortcut = None if module.shortcut is None else Conv(module.shortcut, mode)
        self.kernels = mode.kernels
        self.bias = self.last.shift + (0 if self.shortcut is None else self.shortcut.shift)
        self.bias = self.bias.to(mode.kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Run the block on an (N, C, H, W) input."""
        if self.shortcut is None:
            return self.finish(self.first(x), x)
        skipped = F.conv2d(x, self.shortcut.weight(), None, *self.shortcut.geometry)
        return self.finish(self.first(x), skipped)

    def finish(self, x: Tensor, skipped: Tensor) -> Tensor:
        """Run the rest of the block, from the results of its first convolution and its shortcut."""
        for conv in self.middle:
            x = conv(x)
        return self.kernels.conv_relu(x, self.last.weight(), self.bias, skipped, self.last.geometry)
