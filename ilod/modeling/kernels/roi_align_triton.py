"""RoIAlign on a GPU as small matrix products between a region's bins and 8x8 tiles of cells.

The weights are made in registers. A forward program owns a region and visits the tiles under it;
a backward program owns a tile and visits the regions over it, so neither needs atomic additions.
Cells are (N, H, W, C) and bins are (N * R, P, P, C); `grid` is `roi_align.sampling_grid`'s.
"""

import triton
import triton.language as tl
from torch import Tensor

__all__ = ["pool", "spread"]

TILE = 8
CHANNELS = 128


def _bin_block(side: int) -> int:
    return 16 if side * side <= 16 else 64


def pool(cells: Tensor, bins: Tensor, grid: Tensor, levels: Tensor, level: int, step: int) -> None:
    """Fill the bins of the regions that belong to `level`."""
    _, height, width, channels = cells.shape
    side = bins.shape[1]
    block = _bin_block(side)
    programs = (len(bins), triton.cdiv(channels, CHANNELS), triton.cdiv(side * side, block))
    _pool[programs](
        cells, bins, grid, levels, level, levels.shape[1], height, width, channels,
        side, step, block, TILE, CHANNELS,
    )  # fmt: skip


def spread(
    bins: Tensor, shape: list[int], grid: Tensor, levels: Tensor, level: int, step: int
) -> Tensor:
    """The transpose of `pool`: the gradient of one level's cells."""
    images, height, width, channels = shape
    cells = bins.new_empty(shape)
    side, regions = bins.shape[1], levels.shape[1]
    tiles = triton.cdiv(height, TILE) * triton.cdiv(width, TILE)
    _spread[(tiles, triton.cdiv(channels, CHANNELS), images)](
        cells, bins, grid, levels, level, regions, height, width, channels,
        side, step, _bin_block(side), TILE, CHANNELS, triton.next_power_of_2(regions),
    )  # fmt: skip
    return cells


@triton.jit
def _span(axis: tl.tensor, mask: tl.tensor, length: tl.tensor, BINS: tl.constexpr) -> tuple:
    """Along one axis, the first and last cell that a region can read."""
    start = tl.load(axis, mask, 0.0)
    end = start + BINS * tl.load(axis + 1, mask, 0.0)
    first = tl.minimum(tl.maximum(start, 0.0), length - 1.0)
    last = tl.minimum(tl.maximum(end, 0.0) + 1.0, length - 1.0)
    return first.to(tl.int32), last.to(tl.int32)


@triton.jit
def _taps(
    axis: tl.tensor,
    bin_index: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Along one axis, the (BLOCK, TILE) weights of the cells from `first` on in each bin."""
    start, width, samples = tl.load(axis), tl.load(axis + 1), tl.load(axis + 2)
    cell = (first + tl.arange(0, TILE)).to(tl.float32)
    taps = tl.zeros((BLOCK, TILE), tl.float32)
    sample = tl.full((), 0.5, tl.float32)
    while sample < samples:
        at = (start + width * (bin_index + sample / samples))[:, None]
        nearest = tl.minimum(tl.maximum(at, 0.0), length - 1.0)
        hat = tl.maximum(1.0 - tl.abs(nearest - cell[None, :]), 0.0)
        taps += tl.where((at >= -1.0) & (at <= length), hat, 0.0)
        sample += 1.0
    return taps / tl.maximum(samples, 1.0)


@triton.jit
def _weights(
    grid: tl.tensor,
    bin_index: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The (BLOCK, TILE * TILE) weights of a tile's cells in a block of one region's bins."""
    x = _taps(grid, bin_index % SIDE * STEP, left, width, BLOCK, TILE)
    y = _taps(grid + 3, bin_index // SIDE * STEP, top, height, BLOCK, TILE)
    return tl.reshape(y[:, :, None] * x[:, None, :], (BLOCK, TILE * TILE))


@triton.jit
def _tile(
    image: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    TILE: tl.constexpr,
) -> tuple:
    """The offsets of a tile's values, and which of them exist."""
    cell = tl.arange(0, TILE * TILE)
    y, x = top + cell // TILE, left + cell % TILE
    offsets = ((image * height + y) * width + x)[:, None] * channels + channel[None, :]
    return offsets, ((y < height) & (x < width))[:, None] & (channel < channels)[None, :]


@triton.jit
def _bins(
    region: tl.tensor,
    bin_index: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    SIDE: tl.constexpr,
) -> tuple:
    """The offsets of a block of bins' values, and which of them exist."""
    offsets = (region * SIDE * SIDE + bin_index)[:, None] * channels + channel[None, :]
    return offsets, (bin_index < SIDE * SIDE)[:, None] & (channel < channels)[None, :]


@triton.jit(do_not_specialize=["level", "regions", "height", "width"])
def _pool(
    cells: tl.tensor,
    bins: tl.tensor,
    grid: tl.tensor,
    levels: tl.tensor,
    level: tl.tensor,
    regions: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    region = tl.program_id(0).to(tl.int64)
    if tl.load(levels + region) == level:
        own = grid + 6 * region
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        bin_index = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        first_x, last_x = _span(own, region >= 0, width, SIDE * STEP)
        top, last_y = _span(own + 3, region >= 0, height, SIDE * STEP)
        total = tl.zeros((BLOCK, CHANNELS), tl.float32)
        while top <= last_y:
            left = first_x
            while left <= last_x:
                at, real = _tile(
                    region // regions, top, left, height, width, channel, channels, TILE
                )
                values = tl.load(cells + at, real, 0.0)
                weights = _weights(
                    own, bin_index, top, left, height, width, SIDE, STEP, BLOCK, TILE
                )
                total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
                left += TILE
            top += TILE
        target, wanted = _bins(region, bin_index, channel, channels, SIDE)
        tl.store(bins + target, total, wanted)


@triton.jit(do_not_specialize=["level", "regions", "height", "width"])
def _spread(
    cells: tl.tensor,
    bins: tl.tensor,
    grid: tl.tensor,
    levels: tl.tensor,
    level: tl.tensor,
    regions: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    REGIONS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, TILE)
    top, left = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    image = tl.program_id(2).to(tl.int64)

    lane = tl.arange(0, REGIONS)
    every = image * regions + lane
    over = tl.load(levels + every, lane < regions, -1) == level
    first_x, last_x = _span(grid + 6 * every, over, width, SIDE * STEP)
    first_y, last_y = _span(grid + 6 * every + 3, over, height, SIDE * STEP)
    over &= (first_x < left + TILE) & (last_x >= left) & (first_y < top + TILE) & (last_y >= top)

    total = tl.zeros((TILE * TILE, CHANNELS), tl.float32)
    current = tl.min(tl.where(over, lane, REGIONS), 0)
    while current < REGIONS:
        region = image * regions + current
        for first_bin in tl.static_range(0, SIDE * SIDE, BLOCK):
            bin_index = first_bin + tl.arange(0, BLOCK)
            at, real = _bins(region, bin_index, channel, channels, SIDE)
            values = tl.load(bins + at, real, 0.0)
            weights = _weights(
                grid + 6 * region, bin_index, top, left, height, width, SIDE, STEP, BLOCK, TILE
            )
            weights = tl.trans(weights.to(values.dtype))
            total = tl.dot(weights, values, total, input_precision="ieee")
        current = tl.min(tl.where(over & (lane > current), lane, REGIONS), 0)
    target, wanted = _tile(image, top, left, height, width, channel, channels, TILE)
    tl.store(cells + target, total, wanted)
