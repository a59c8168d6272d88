"""The RPN head and the box head that suit `FrozenViT`.

Shapes: N images, A anchors of a cell, R regions, P the side of a pooled region.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, RPN_HEAD_REGISTRY, build_anchor_generator
from torch import Tensor, nn

__all__ = ["LinearRPNHead", "WhatWhereHead"]


@RPN_HEAD_REGISTRY.register()
class LinearRPNHead(nn.Module):
    """Predicts from each cell by itself, for a backbone whose neck has already gathered context.

    Args:
        in_channels: those of every level's map.
        num_anchors: A.
    """

    capturable = channels_last = True

    @configurable
    def __init__(self, *, in_channels: int, num_anchors: int) -> None:
        super().__init__()
        self.num_anchors, self.predictor = num_anchors, nn.Linear(in_channels, 5 * num_anchors)
        nn.init.normal_(self.predictor.weight, std=0.01)
        nn.init.zeros_(self.predictor.bias)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        """Return the arguments for the maps of MODEL.RPN.IN_FEATURES."""
        anchors = build_anchor_generator(cfg, input_shape).num_anchors[0]
        return {"in_channels": input_shape[0].channels, "num_anchors": anchors}

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's (N, A, H, W) objectness logits and (N, 4A, H, W) box deltas."""
        with torch.autocast(maps[0].device.type, enabled=False):  # Scores rounded to bf16 tie.
            both = [self.predictor(x.float().permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for x in maps]
        return [x[:, : self.num_anchors] for x in both], [x[:, self.num_anchors :] for x in both]


@ROI_BOX_HEAD_REGISTRY.register()
class WhatWhereHead(nn.Module):
    """Reads what a region holds from the trunk's mean feature, and where from the neck's grid.

    Args:
        input_shape: that of a pooled region of `FrozenViT`'s "regions".
        neck_channels: how many of its channels, the first ones, are the neck's.
        grid_channels: how many each cell of the grid is narrowed to.
        width: that of the hidden layers and of the output.
    """

    capturable = channels_last = True

    @configurable
    def __init__(
        self, input_shape: ShapeSpec, *, neck_channels: int, grid_channels: int, width: int
    ) -> None:
        super().__init__()
        self.what = nn.Linear(input_shape.channels - neck_channels, width)
        self.narrow = nn.Linear(neck_channels, grid_channels)
        self.where = nn.Linear(grid_channels * input_shape.height * input_shape.width, width)
        self.mix = nn.Linear(2 * width, width)
        self.output_shape = ShapeSpec(channels=width)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the arguments: MODEL.ROI_BOX_HEAD.CONV_DIM is the grid's, and FC_DIM the width."""
        return {
            "input_shape": input_shape,
            "neck_channels": cfg.MODEL.VIT.NECK_CHANNELS,
            "grid_channels": cfg.MODEL.ROI_BOX_HEAD.CONV_DIM,
            "width": cfg.MODEL.ROI_BOX_HEAD.FC_DIM,
        }

    def forward(self, regions: Tensor) -> Tensor:
        """Map (R, channels, P, P) pooled regions to (R, width) embeddings."""
        cells, count = regions.permute(0, 2, 3, 1), self.narrow.in_features
        what = self.what(cells[..., count:].detach().mean((1, 2)))
        where = self.where(F.gelu(self.narrow(cells[..., :count])).flatten(1))
        return F.relu(self.mix(F.relu(torch.cat([what, where], 1))))
