"""Keeping a survey's pooled regions, so that the box head can train on them without the backbone.

On a CPU a large backbone costs as much as the box head's training on fifty regions. Regions of many
images in one batch also teach far more than as many regions of two images.
Shapes: N images, R regions of an image, M regions, C channels, P the side of a pooled region.
"""

import torch
from torch import Tensor

__all__ = ["RegionCache"]

_LEVELS = 127  # Of an int8, on either side of zero.


class RegionCache:
    """An even sample of the regions that it is offered, at one byte for each value.

    Args:
        size: the most bytes that it may take.
    """

    def __init__(self, size: int) -> None:
        self.size, self.offered = size, 0
        self._values = self._scales = self._numbers = torch.empty(0)

    def __len__(self) -> int:
        return min(self.offered, len(self._numbers))

    def offer(self, pooled: Tensor) -> None:
        """Number (M, C, P, P) regions after those offered so far, and keep some of them."""
        pooled = pooled.movedim(1, -1)
        if not self.offered:  # A CPU's memory is taken only once it is written.
            slots = max(self.size // pooled.shape[1:].numel(), 1)
            self._values = pooled.new_empty(slots, *pooled.shape[1:], dtype=torch.int8)
            self._scales = pooled.new_empty(slots, 1, 1, pooled.shape[3])
            self._numbers = pooled.new_empty(slots, dtype=torch.long)
        scales = (pooled.abs().amax((1, 2), keepdim=True) / _LEVELS).clamp(min=1e-20)
        values = (pooled.float() / scales).round_().clamp_(-_LEVELS, _LEVELS)
        chances = torch.rand(len(values), device=values.device).tolist()
        for value, scale, chance in zip(values, scales, chances, strict=True):
            # This is reservoir sampling: once all slots are full, a region may take another's.
            is_full = self.offered >= len(self._numbers)
            slot = int(chance * (self.offered + 1)) if is_full else self.offered
            if slot < len(self._numbers):
                self._values[slot], self._scales[slot] = value, scale
                self._numbers[slot] = self.offered
            self.offered += 1

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the (count, C, P, P) features of random regions, and their (count,) numbers."""
        slots = torch.randint(len(self), (count,), device=self._values.device)
        return (self._values[slots] * self._scales[slots]).movedim(-1, 1), self._numbers[slots]
