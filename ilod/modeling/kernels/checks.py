"""Small comparisons of each fast kernel with its plain form. Each raises if they disagree."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .conv import Geometry, plain_conv_relu
from .nms import plain_nms
from .roi_align import Pooling, plain_roi_align

__all__ = [
    "at_each_shape",
    "check_conv_relu",
    "check_nms",
    "check_roi_align",
    "random_boxes",
    "relative_error",
]

# Of a whole tensor. cuDNN rounds fp32 inputs to TF32, and either rounding flips a few ReLUs.
TOLERANCE = {torch.float32: 0.03, torch.bfloat16: 0.08}


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference of two tensors, divided by the norm of `expected`."""
    found, expected = found.detach().float(), expected.detach().float()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def at_each_shape(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a fused convolution, so that its first result at each shape is checked on one image.

    cuDNN chooses its algorithm by the shape, so a check at one shape says little of another.
    """
    checked = set()

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Geometry
    ) -> Tensor:
        y = kernel(x, weight, bias, residual, geometry)
        if (key := (x.shape, weight.shape, residual is None, geometry)) not in checked:
            with torch.no_grad():
                skipped = None if residual is None else residual[:1]
                expected = plain_conv_relu(x[:1], weight, bias, skipped, geometry)
                if expected.isfinite().all():  # Otherwise the training has diverged.
                    _require_close(y[:1], expected)
            checked.add(key)
        return y

    return convolve


def check_conv_relu(kernel: Callable, device: torch.device, dtype: torch.dtype) -> None:
    """Raise if a fused convolution or its gradients differ from `plain_conv_relu`'s."""
    random = partial(_random, torch.Generator().manual_seed(0), device, dtype)
    for size, stride, with_residual in [(3, 1, False), (3, 2, False), (1, 1, True), (3, 1, True)]:
        geometry = Geometry((stride, stride), (size // 2, size // 2), (1, 1), 1)
        x, weight, bias = inputs = [random(2, 32, 9, 11), random(64, 32, size, size), random(64)]
        residual = random(2, 64, 9, 11) if with_residual else None
        results = [form(x, weight, bias, residual, geometry) for form in (kernel, plain_conv_relu)]
        _compare(results, inputs if residual is None else [*inputs, residual], random)


def check_roi_align(kernel: Callable, device: torch.device, dtype: torch.dtype) -> None:
    """Raise if a RoIAlign or its gradients differ from `plain_roi_align`'s."""
    generator = torch.Generator().manual_seed(0)
    random = partial(_random, generator, device, dtype)
    maps = [random(2, 32, 12, 18), random(2, 32, 6, 9)]
    boxes = random_boxes(generator, 2, 6, 50).to(device) - 6
    levels = torch.randint(2, (2, 6), generator=generator).to(device)
    for pooling in Pooling(7, 1 / 4, 0, True), Pooling(7, 1 / 4, 2, False, step=2):
        results = [form(maps, boxes, levels, pooling) for form in (kernel, plain_roi_align)]
        _compare(results, maps, random)


def check_nms(kernel: Callable, device: torch.device, dtype: torch.dtype) -> None:
    """Raise if an NMS keeps other boxes than `plain_nms` does."""
    generator = torch.Generator().manual_seed(0)
    boxes = random_boxes(generator, 2, 700, 60).round().to(device)  # Whole numbers: no rounding.
    groups = torch.randint(2, (2, 700), generator=generator).to(device)
    groups[1, 500:] = -1
    for count in 150, 700:
        found, expected = (form(boxes, groups, 0.5, count) for form in (kernel, plain_nms))
        if not torch.equal(found, expected):
            raise ArithmeticError("it keeps other boxes than the plain form")


def random_boxes(generator: torch.Generator, images: int, count: int, extent: float) -> Tensor:
    """Return (images, count, 4) boxes whose corners and sides are uniform up to `extent`."""
    corner, size = torch.rand(2, images, count, 2, generator=generator) * extent
    return torch.cat([corner, corner + size + 1], -1)


def _random(
    generator: torch.Generator, device: torch.device, dtype: torch.dtype, *shape: int
) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    values = torch.randn(shape, generator=generator).to(device, dtype)
    return values.contiguous(memory_format=layout).requires_grad_()


def _compare(results: list[Tensor], inputs: list[Tensor], random: Callable) -> None:
    """Compare the fast and the plain result, and their gradients with respect to `inputs`."""
    direction = random(*results[1].shape).detach()
    found, expected = ([y, *torch.autograd.grad(y, inputs, direction)] for y in results)
    for pair in zip(found, expected, strict=True):
        _require_close(*pair)


def _require_close(found: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(found, expected)) <= TOLERANCE[expected.dtype]:
        raise ArithmeticError(f"it differs from the plain form by {error:.1%}")
