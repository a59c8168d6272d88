"""Pooling a region of `FrozenViT`'s map into one vector, with matrix products.

Shapes: N images, R regions, H and W the sides of the map, D channels of the trunk, G channels of
the neck, P the side of the grid.
"""

import torch
from detectron2.structures import Boxes
from torch import Tensor, nn

__all__ = ["WhatWherePooler"]

_CONTEXT = 1.4  # The grid reaches beyond the region, so that it sees where an object goes on.
_SAMPLES = 2  # Along each side of a bin of the grid.
_MEAN_SAMPLES = 10  # Along each side of a region.


class WhatWherePooler(nn.Module):
    """Pools the trunk's channels to their mean, and the neck's to a grid.

    RoIAlign is linear and separable, so each is a product with the map. That is several times less
    work than pooling a grid of every channel, and it exports as it is.

    Args:
        stride: that of the map.
        grid_channels: G, the map's first channels. The other D are the trunk's.
        side: P.
    """

    output_size = 1, 1

    def __init__(self, stride: int, grid_channels: int, side: int) -> None:
        super().__init__()
        self.stride, self.grid_channels, self.side = stride, grid_channels, side

    def forward(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """Pool each image's `Boxes`, as Detectron2's `ROIPooler` is asked to."""
        pooled = [self.pool(maps[0][i : i + 1], own.tensor[None]) for i, own in enumerate(boxes)]
        return torch.cat(pooled)

    def pool(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Pool (N, R, 4) boxes from an (N, G + D, H, W) map.

        Returns:
            (N * R, D + P * P * G, 1, 1) vectors: the mean, and then the grid.
        """
        cells, boxes = features.permute(0, 2, 3, 1), boxes.detach() / self.stride
        _, height, width, _ = cells.shape

        def weights(scale: float, bins: int, samples: int) -> list[Tensor]:
            axes = (boxes[..., 1], boxes[..., 3], height), (boxes[..., 0], boxes[..., 2], width)
            return [_weights(*axis, scale, bins, samples).to(cells.dtype) for axis in axes]

        tokens = cells[..., self.grid_channels :].flatten(1, 2)
        tokens = tokens.detach() if self.training else tokens  # The trunk learns nothing.
        y, x = weights(1.0, 1, _MEAN_SAMPLES)
        mean = (y.transpose(2, 3) * x).flatten(2) @ tokens
        y, x = weights(_CONTEXT, self.side, _SAMPLES)
        rows = y.flatten(1, 2) @ cells[..., : self.grid_channels].flatten(2)
        rows = rows.reshape(-1, self.side, width, self.grid_channels).transpose(1, 2).flatten(2)
        grid = (x.flatten(0, 1) @ rows).flatten(1)
        return torch.cat([mean.flatten(0, 1), grid], 1)[..., None, None]


def _weights(
    low: Tensor, high: Tensor, cells: int, scale: float, bins: int, samples: int
) -> Tensor:
    """Return the (N, R, bins, cells) weights of RoIAlign along one axis.

    Args:
        low, high: the regions' (N, R) edges, in cells.
        cells: the map's length.
        scale: the factor by which each region grows about its centre.
        bins: how many parts it is cut into.
        samples: how many points of a bin are averaged.
    """
    steps = (torch.arange(bins * samples, device=low.device) + 0.5) / (bins * samples) - 0.5
    at = ((low + high - 1) / 2)[..., None, None] + (scale * (high - low))[..., None, None] * (
        steps.view(bins, samples)
    )
    centres = torch.arange(cells, device=low.device).float()
    inside = (at >= -1) & (at <= centres[-1] + 1)
    at = torch.minimum(at.clamp(min=0), centres[-1])
    return ((1 - (at[..., None] - centres).abs()).relu() * inside[..., None]).mean(3)
