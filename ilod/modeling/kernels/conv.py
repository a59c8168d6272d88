"""Convolution, residual sum and ReLU in one operation."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Geometry", "fused_conv_relu", "plain_conv_relu"]


class Geometry(NamedTuple):
    """The arguments that `F.conv2d` takes after the bias."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def plain_conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Geometry
) -> Tensor:
    """Return relu(conv(x) + residual).

    Args:
        x: (N, C, H, W) input.
        weight, bias: the convolution's.
        residual: a tensor of the result's shape to add, or None.
        geometry: the convolution's other arguments.
    """
    y = F.conv2d(x, weight, bias, *geometry)
    return (y if residual is None else y.add_(residual)).relu_()


def fused_conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Geometry
) -> Tensor:
    """Compute `plain_conv_relu` in one cuDNN call, where its tensor-core kernels allow that."""
    if weight.shape[0] % 8 or weight.shape[1] % 8 or geometry.groups > 1:
        return plain_conv_relu(x, weight, bias, residual, geometry)
    return _FusedConvReLU.apply(x, weight, bias, residual, geometry)


class _FusedConvReLU(torch.autograd.Function):
    """PyTorch has no derivative for cuDNN's fused calls."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        geometry: Geometry,
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if residual is None:
            y = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        else:
            residual = residual.contiguous(memory_format=torch.channels_last)
            y = torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *geometry)
        ctx.save_for_backward(x, weight, y)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.geometry
        needed = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad = torch.ops.aten.threshold_backward(grad, y, 0)
        grads = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], stride, padding, dilation, False, (0, 0), groups,
            needed[:3],
        )  # fmt: skip
        return *grads, grad if needed[3] else None, None
