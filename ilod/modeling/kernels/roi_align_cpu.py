"""RoIAlign on a CPU as a sparse matrix product, which `embedding_bag` vectorises over channels.

Cells are (N, H, W, C) and bins are (N * R, P, P, C); `grid` is `roi_align.sampling_grid`'s.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["pool", "spread"]


def pool(cells: Tensor, bins: Tensor, grid: Tensor, levels: Tensor, level: int, step: int) -> None:
    """Fill the bins of the regions that belong to `level`."""
    regions = (levels.flatten() == level).nonzero()[:, 0]
    if len(regions):
        side = bins.shape[1]
        row, cell, weight = _entries(grid, regions, cells.shape, side, step)
        sums = _product(row, cell, weight, cells, len(regions) * side * side)
        bins.index_copy_(0, regions, sums.view(-1, *bins.shape[1:]))


def spread(
    bins: Tensor, shape: list[int], grid: Tensor, levels: Tensor, level: int, step: int
) -> Tensor:
    """The transpose of `pool`: the gradient of one level's cells."""
    regions = (levels.flatten() == level).nonzero()[:, 0]
    if not len(regions):
        return bins.new_zeros(shape)
    side = bins.shape[1]
    row, cell, weight = _entries(grid, regions, shape, side, step)
    cell, order = cell.sort(stable=True)
    rows = torch.arange(len(bins) * side * side, dtype=torch.int32).view(len(bins), -1)[regions]
    row = rows.flatten().index_select(0, row.index_select(0, order))
    count = shape[0] * shape[1] * shape[2]
    return _product(cell, row, weight.index_select(0, order), bins, count).view(shape)


def _product(row: Tensor, column: Tensor, value: Tensor, dense: Tensor, rows: int) -> Tensor:
    """A sparse matrix, whose entries are sorted by row, times the channel vectors of `dense`."""
    starts = torch.searchsorted(row, torch.arange(rows, dtype=row.dtype), out_int32=True)
    weights = value.to(dense.dtype)
    table = dense.detach().flatten(0, 2)
    return F.embedding_bag(column, table, starts, mode="sum", per_sample_weights=weights)


def _entries(
    grid: Tensor, regions: Tensor, shape: Sequence[int], side: int, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The pooling matrix of `regions`: bin, cell and weight of each entry, in order of bins."""
    _, height, width, _ = shape
    image = (regions // grid.shape[1]).int().view(-1, 1, 1)
    grid = grid.flatten(0, 1)[regions]
    x, x_weight = _taps(grid[:, 0], width, side, step)
    y, y_weight = _taps(grid[:, 1], height, side, step)
    y = (image * height + y) * width
    weight = (y_weight[:, :, None, :, None] * x_weight[:, None, :, None, :]).flatten()
    cell = (y[:, :, None, :, None] + x[:, None, :, None, :]).flatten()
    used = weight.nonzero()[:, 0].int()
    row = used // (x.shape[-1] * y.shape[-1])
    return row, cell.index_select(0, used), weight.index_select(0, used)


def _taps(axis: Tensor, length: int, side: int, step: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the (R, P, T) cells that each bin reads and their weights."""
    start, width, samples = axis.T[..., None, None]
    sample = torch.arange(max(int(samples.max()), 1))
    share = 1 / samples.clamp(min=1)
    at = start + width * (step * torch.arange(side)[:, None] + (sample + 0.5) * share)
    weight = ((sample < samples) & (at >= -1) & (at <= length)) * share
    at = at.clamp(0, length - 1)
    first = at[..., :1].floor()
    offset = (at - first) * (weight > 0)
    low, fraction = offset.long(), offset.frac()
    taps = at.new_zeros(*at.shape[:2], int(low.max()) + 2)
    taps.scatter_add_(2, low, weight * (1 - fraction)).scatter_add_(2, low + 1, weight * fraction)
    return first.int() + torch.arange(taps.shape[2], dtype=torch.int32), taps
