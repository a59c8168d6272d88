"""Exact greedy NMS on the device: one program walks each image's boxes, a block at a time.

A block is first tested against the survivors so far, then against itself. The walk ends when
enough boxes have survived or none is left, so it needs no M x M mask and no limit on sweeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

__all__ = ["nms"]

BLOCK = 64  # Boxes decided at a time ...
SPAN = 128  # ... against this many survivors at a time. Larger ones spill registers.
WARPS = 16


def nms(boxes: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    """Launch the kernel. The arguments and the result are those that `kernels.nms` describes."""
    kept = groups.new_full((len(boxes), count), -1)
    real = (groups >= 0).sum(1, dtype=torch.int32)
    _walk[(len(boxes),)](
        boxes.contiguous(), groups.contiguous(), real, kept, boxes.shape[1], count, threshold,
        BLOCK, SPAN, num_warps=WARPS,
    )  # fmt: skip
    return kept


@triton.jit
def _load(boxes: tl.tensor, groups: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple:
    x0 = tl.load(boxes + 4 * index, mask, 0.0)
    y0 = tl.load(boxes + 4 * index + 1, mask, 0.0)
    x1 = tl.load(boxes + 4 * index + 2, mask, 0.0)
    y1 = tl.load(boxes + 4 * index + 3, mask, 0.0)
    return x0, y0, x1, y1, tl.load(groups + index, mask, -1).to(tl.int32)


@triton.jit
def _clashes(
    boxes: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    column_mask: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Which boxes of `rows` overlap which boxes of `columns` by more than the threshold."""
    ax0, ay0, ax1, ay1, a = _load(boxes, groups, rows[:, None], row_mask[:, None])
    bx0, by0, bx1, by1, b = _load(boxes, groups, columns[None, :], column_mask[None, :])
    width = tl.maximum(tl.minimum(ax1, bx1) - tl.maximum(ax0, bx0), 0.0)
    height = tl.maximum(tl.minimum(ay1, by1) - tl.maximum(ay0, by0), 0.0)
    shared = width * height
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared
    return (shared > threshold * union) & (a == b)


@triton.jit(do_not_specialize=["length", "count"])
def _walk(
    boxes: tl.tensor,
    groups: tl.tensor,
    real: tl.tensor,
    kept: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * length * 4
    groups += image * length
    kept += image * count
    end = tl.load(real + image)
    lane, span = tl.arange(0, BLOCK), tl.arange(0, SPAN)
    start = tl.zeros((), tl.int32)
    found = tl.zeros((), tl.int32)
    while (start < end) & (found < count):
        index = start + lane
        inside = index < end

        hit = tl.zeros((BLOCK, SPAN), tl.int1)
        first = tl.zeros((), tl.int32)
        while first < found:
            used = first + span < found
            earlier = tl.load(kept + first + span, used, 0, volatile=True)
            hit |= _clashes(boxes, groups, index, inside, earlier, used, threshold)
            first += SPAN
        free = (inside & (tl.max(hit.to(tl.int32), 1) == 0)).to(tl.int32)

        # Sweep s settles at least the first s boxes of the block; a few sweeps settle most blocks.
        beaten_by = _clashes(boxes, groups, index, inside, index, inside, threshold)
        beaten_by = (beaten_by & (lane[None, :] < lane[:, None])).to(tl.int32)
        alive = free
        changes = tl.full((), 1, tl.int32)
        while changes > 0:
            swept = free * (1 - tl.max(beaten_by * alive[None, :], 1))
            changes = tl.sum((swept != alive).to(tl.int32), 0)
            alive = swept

        slot = found + tl.cumsum(alive, 0) - 1
        tl.store(kept + slot, index, (alive > 0) & (slot < count))
        tl.debug_barrier()  # The next block reads what other threads have just stored.
        found += tl.sum(alive, 0)
        start += BLOCK
