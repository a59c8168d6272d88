"""The RPN head and the RoI heads that suit `FrozenViT`.

Shapes: N images, A anchors of a cell, R regions, G channels of a cell of the pooled grid.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    RPN_HEAD_REGISTRY,
    StandardROIHeads,
    build_anchor_generator,
    build_box_head,
)
from torch import Tensor, nn

from ..voting import VotingOutputLayers
from .pooler import WhatWherePooler

__all__ = ["LinearRPNHead", "WhatWhereHead", "WhatWhereROIHeads"]

_FIRST_OBJECTNESS = -4.0  # Nearly every anchor is background.


@RPN_HEAD_REGISTRY.register()
class LinearRPNHead(nn.Module):
    """Predicts from each cell by itself, for a backbone whose neck has already gathered context.

    Args:
        in_channels: those of each level's map.
        num_anchors: A.
    """

    @configurable
    def __init__(self, *, in_channels: list[int], num_anchors: int) -> None:
        super().__init__()
        predictors = [nn.Linear(channels, 5 * num_anchors) for channels in in_channels]
        for predictor in predictors:
            nn.init.normal_(predictor.weight, std=0.01)
            nn.init.zeros_(predictor.bias)
            nn.init.constant_(predictor.bias[:num_anchors], _FIRST_OBJECTNESS)
        self.num_anchors, self.predictors = num_anchors, nn.ModuleList(predictors)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: list[ShapeSpec]) -> dict[str, Any]:
        """Return the arguments for the maps of MODEL.RPN.IN_FEATURES."""
        anchors = build_anchor_generator(cfg, input_shape).num_anchors[0]
        return {"in_channels": [shape.channels for shape in input_shape], "num_anchors": anchors}

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's (N, A, H, W) objectness logits and (N, 4A, H, W) box deltas."""
        with torch.autocast(maps[0].device.type, enabled=False):  # Scores rounded to bf16 tie.
            both = [
                predictor(x.permute(0, 2, 3, 1).float()).permute(0, 3, 1, 2)
                for predictor, x in zip(self.predictors, maps, strict=True)
            ]
        return [x[:, : self.num_anchors] for x in both], [x[:, self.num_anchors :] for x in both]


@ROI_BOX_HEAD_REGISTRY.register()
class WhatWhereHead(nn.Module):
    """Reads what a region holds from the trunk's mean features, and where from the neck's grid.

    Args:
        input_shape: that of `WhatWherePooler`'s vectors.
        grid_size: how many of their values, the last ones, are the grid's.
        width: that of the hidden layers and of the output.
    """

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, grid_size: int, width: int) -> None:
        super().__init__()
        self.what = nn.Linear(input_shape.channels - grid_size, width)
        self.where = nn.Linear(grid_size, width)
        self.mix = nn.Linear(2 * width, width)
        self.output_shape = ShapeSpec(channels=width)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the arguments for MODEL.ROI_BOX_HEAD, whose CONV_DIM is G and FC_DIM the width."""
        head = cfg.MODEL.ROI_BOX_HEAD
        grid_size = head.CONV_DIM * head.POOLER_RESOLUTION**2
        return {"input_shape": input_shape, "grid_size": grid_size, "width": head.FC_DIM}

    def forward(self, regions: Tensor) -> Tensor:
        """Map `WhatWherePooler`'s vectors to (R, width) embeddings."""
        vectors, count = regions.flatten(1), self.what.in_features
        what, where = self.what(vectors[:, :count]), self.where(F.gelu(vectors[:, count:]))
        return F.relu(self.mix(F.relu(torch.cat([what, where], 1))))


@ROI_HEADS_REGISTRY.register()
class WhatWhereROIHeads(StandardROIHeads):
    """Detectron2's RoI heads, with `WhatWherePooler` and `VotingOutputLayers` for the boxes."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        names, head = cfg.MODEL.ROI_HEADS.IN_FEATURES, cfg.MODEL.ROI_BOX_HEAD
        shape, grid, side = input_shape[names[0]], head.CONV_DIM, head.POOLER_RESOLUTION
        pooled = ShapeSpec(shape.channels - grid + side * side * grid, 1, 1)
        box_head = build_box_head(cfg, pooled)
        return {
            "box_in_features": names,
            "box_pooler": WhatWherePooler(shape.stride, grid, side),
            "box_head": box_head,
            "box_predictor": VotingOutputLayers(cfg, box_head.output_shape),
        }
