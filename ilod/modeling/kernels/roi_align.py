"""RoIAlign over a feature pyramid, for the same number of regions in every image.

Both forms take one (N, C, H, W) map per level, (N, R, 4) fp32 boxes in pixels, the (N, R) level of
each box and a `Pooling`. They return (N * R, C, P, P) in the maps' type, channels-last.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor

from ...utils.devices import on_device
from . import roi_align_cpu

__all__ = ["Pooling", "fast_roi_align", "plain_roi_align", "sampling_grid"]


class Pooling(NamedTuple):
    """The settings of a RoIAlign."""

    size: int  # Bins along each side of a box.
    scale: float  # Cells per pixel at level 0; each further level has half as many.
    sampling_ratio: int  # Samples along each side of a bin; 0 takes about one per cell.
    aligned: bool
    step: int = 1  # Only every step-th bin is wanted, as by a strided 1x1 convolution.

    @property
    def side(self) -> int:
        """P, the side of the result."""
        return -(-self.size // self.step)


def plain_roi_align(maps: list[Tensor], boxes: Tensor, levels: Tensor, pooling: Pooling) -> Tensor:
    """Run torchvision's RoIAlign on each level, in fp32."""
    image = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    image = image.view(-1, 1, 1).expand(-1, boxes.shape[1], 1)
    pooled: Any = 0
    for level, features in enumerate(maps):
        # A point far outside the map pools to zero, which spares selecting each level's boxes.
        own = torch.where((levels == level)[..., None], boxes, -1e5)
        pooled += torchvision.ops.roi_align(
            features.float(),
            torch.cat([image, own], -1).flatten(0, 1),
            pooling.size,
            pooling.scale / 2**level,
            pooling.sampling_ratio,
            pooling.aligned,
        )
    pooled = pooled[..., :: pooling.step, :: pooling.step]
    return pooled.to(maps[0].dtype).contiguous(memory_format=torch.channels_last)


def fast_roi_align(
    maps: list[Tensor],
    boxes: Tensor,
    levels: Tensor,
    pooling: Pooling,
    on_gradient_failure: Callable[[Exception], None] | None = None,
) -> Tensor:
    """RoIAlign is linear and separable: a bin is a weighted sum of the cells under it.

    If the backward kernel fails, `on_gradient_failure` is given the error, and the gradient comes
    from the plain form. Without that function the error is raised.
    """
    with on_device(boxes.device):
        return _FastRoIAlign.apply(boxes, levels.contiguous(), pooling, on_gradient_failure, *maps)


class _FastRoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, levels: Tensor, pooling: Pooling, on_failure: Any, *maps: Tensor
    ) -> Tensor:
        cells = [features.permute(0, 2, 3, 1).contiguous() for features in maps]
        grid = sampling_grid(boxes, levels, pooling)
        ctx.pooling, ctx.on_failure, ctx.shapes = pooling, on_failure, [x.shape for x in cells]
        ctx.save_for_backward(boxes, levels, grid)
        return _pool(cells, grid, levels, pooling.side, pooling.step).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (boxes, levels, grid), pooling = ctx.saved_tensors, ctx.pooling
        bins = grad.permute(0, 2, 3, 1).contiguous()
        try:
            grads = [_spread(bins, grid, levels, *x, pooling.step) for x in enumerate(ctx.shapes)]
        except Exception as error:
            if ctx.on_failure is None:
                raise
            ctx.on_failure(error)
            with torch.enable_grad():  # The gradient of a linear map is the same at any input.
                cells = [grad.new_zeros(shape).requires_grad_() for shape in ctx.shapes]
                maps = [x.permute(0, 3, 1, 2) for x in cells]
                pooled = plain_roi_align(maps, boxes, levels, pooling)
            grads = list(torch.autograd.grad(pooled, cells, grad))
        return None, None, None, None, *(x.permute(0, 3, 1, 2) for x in grads)


def sampling_grid(boxes: Tensor, levels: Tensor, pooling: Pooling) -> Tensor:
    """Return (N, R, 2, 3): along x and y, a box's start, bin size in cells and samples a bin."""
    boxes = boxes * (pooling.scale * torch.exp2(-levels))[..., None]
    if pooling.aligned:
        boxes = boxes - 0.5
    start, extent = boxes[..., :2], boxes[..., 2:] - boxes[..., :2]
    width = extent.clamp(min=0 if pooling.aligned else 1) / pooling.size
    fixed = pooling.sampling_ratio
    samples = torch.full_like(width, fixed) if fixed > 0 else width.ceil()
    return torch.stack([start, width, samples], -1)


def _backend(grid: Tensor) -> ModuleType:
    if not grid.is_cuda:
        return roi_align_cpu
    from . import roi_align_triton

    return roi_align_triton


@torch.library.custom_op("ilod::roi_align", mutates_args=())
def _pool(cells: list[Tensor], grid: Tensor, levels: Tensor, side: int, step: int) -> Tensor:
    pooled = cells[0].new_empty(levels.numel(), side, side, cells[0].shape[-1])
    for level, source in enumerate(cells):
        _backend(grid).pool(source, pooled, grid, levels, level, step)
    return pooled


@torch.library.custom_op("ilod::roi_align_backward", mutates_args=())
def _spread(
    grad: Tensor, grid: Tensor, levels: Tensor, level: int, shape: list[int], step: int
) -> Tensor:
    return _backend(grid).spread(grad, shape, grid, levels, level, step)
