"""The backbone: a frozen vision transformer under a light, trainable neck.

Shapes: N images, C channels of the neck, G of them that the box head reads, D channels of a token,
H and W the sides of the grid of patches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn

from ...errors import InputError
from ..backbone import Features, SplitBackbone
from .trunk import STRIDE, ViTTrunk

__all__ = ["FrozenViT"]

_FINE_CHANNELS = 64  # Of "p3".


@BACKBONE_REGISTRY.register()
class FrozenViT(SplitBackbone):
    """Gives the RPN two narrow maps, and the RoI heads the trunk's own last features beside them.

    The outputs are "p3" and "p4", at strides 8 and 16, and "regions", which is G channels of "p4"
    followed by the D channels of the last block that is read. Since those never change, no step
    loses what a later class will need.

    Args:
        trunk: the vision transformer.
        channels: C.
        dilations: that of each of the neck's residual 3x3 convolutions.
        grid_channels: G.
    """

    size_divisibility = STRIDE
    trunk: ViTTrunk

    @configurable
    def __init__(
        self,
        *,
        trunk: ViTTrunk,
        channels: int,
        dilations: Sequence[int],
        grid_channels: int,
    ) -> None:
        super().__init__()
        widths = [shape.channels for shape in trunk.output_shape().values()]
        self.trunk, self.project = trunk, nn.Linear(sum(widths), channels)
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, 1, x, x) for x in dilations)
        self.upsample = nn.Linear(channels, 4 * _FINE_CHANNELS)
        self.narrow = nn.Linear(channels, grid_channels)
        self._out_features = ["p3", "p4", "regions"]
        self._out_feature_channels = {
            "p3": _FINE_CHANNELS,
            "p4": channels,
            "regions": grid_channels + widths[-1],
        }
        self._out_feature_strides = {"p3": STRIDE // 2, "p4": STRIDE, "regions": STRIDE}

    @classmethod
    def add_config(cls, cfg: CfgNode) -> None:
        """Declare the keys of MODEL.VIT, unless a model's config has already given them values."""
        if "VIT" in cfg.MODEL:
            return
        vit = cfg.MODEL.VIT = CfgNode()
        vit.NAME = "vit_small_patch14_reg4_dinov2.lvd142m"  # A VisionTransformer of timm.
        vit.BLOCKS = [-5, -1]  # The blocks to read. Negative indices count from the end.
        vit.NECK_CHANNELS = 96
        vit.NECK_DILATIONS = [1, 2, 4]

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the arguments for MODEL.VIT."""
        if cfg.INPUT.FORMAT != "RGB":
            raise InputError("timm's vision transformers need INPUT.FORMAT RGB.")
        vit = cfg.MODEL.VIT
        trunk = ViTTrunk(vit.NAME, vit.BLOCKS, cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD)
        return {
            "trunk": trunk,
            "channels": vit.NECK_CHANNELS,
            "dilations": vit.NECK_DILATIONS,
            "grid_channels": cfg.MODEL.ROI_BOX_HEAD.CONV_DIM,
        }

    def load_pretrained(self, state: dict[str, torch.Tensor], name: str) -> None:
        """Load the trunk from a timm checkpoint. `name` is for messages."""
        self.trunk.load_pretrained(state, name)

    def forward_from_trunk(self, features: Features) -> Features:
        """Map the trunk's (N, D, H, W) maps to "p3", "p4" and "regions"."""
        tokens = [features[name].permute(0, 2, 3, 1) for name in self.trunk.output_shape()]
        p4 = self.project(torch.cat(tokens, 3)).permute(0, 3, 1, 2)
        for conv in self.convs:
            p4 = p4 + F.relu(conv(p4))
        cells = p4.permute(0, 2, 3, 1)
        count, height, width, _ = cells.shape
        quarters = F.relu(self.upsample(cells)).reshape(count, height, width, 2, -1)
        p3 = quarters.transpose(2, 3).reshape(count, 2 * height, 2 * width, _FINE_CHANNELS)
        regions = torch.cat([self.narrow(cells), tokens[-1].to(cells.dtype)], 3)
        return {"p3": p3.permute(0, 3, 1, 2), "p4": p4, "regions": regions.permute(0, 3, 1, 2)}
