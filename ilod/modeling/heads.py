"""The stock RPN head and box head, run on a whole batch with the same count of regions each.

Shapes: N images, A anchors of a level, R regions, K classes, D embedding channels. The layers that
give logits and deltas run in fp32, since scores rounded to bf16 tie.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.roi_heads import Res5ROIHeads
from torch import Tensor

from ..kernels import Pooling
from .boxes import area
from .layers import Block, Chain, Mode, Plain, layer

__all__ = ["BoxHead", "Pooler", "Predictions", "RPNHead"]


class Predictions(NamedTuple):
    logits: Tensor  # (N, R, K + 1), background last
    deltas: Tensor  # (N, R, 4K), or (N, R, 4) if the regression is class-agnostic
    embedding: Tensor  # (N, R, D), which the two above are linear in

    def split(self, count: int) -> tuple["Predictions", "Predictions"]:
        """Those for each image's first `count` regions, and those for the rest."""
        first, rest = zip(*(x.tensor_split([count], 1) for x in self), strict=True)
        return Predictions(*first), Predictions(*rest)


class RPNHead:
    def __init__(self, module: Any, mode: Mode) -> None:
        self.module = module
        self.hidden = layer(module.conv, mode) if type(module) is StandardRPNHead else None
        self.whole = Plain(module, mode)

    def __call__(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Per level, (N, A) objectness logits and (N, A, 4) deltas, in the order of the anchors."""
        if self.hidden is None:
            logits, deltas = ([x.float().movedim(1, -1) for x in xs] for xs in self.whole(maps))
        else:
            convs = self.module.objectness_logits, self.module.anchor_deltas
            weight = torch.cat([conv.weight for conv in convs])
            bias = torch.cat([conv.bias for conv in convs])
            both = [F.conv2d(self.hidden(x).float(), weight, bias).movedim(1, -1) for x in maps]
            count = [conv.out_channels for conv in convs]
            logits, deltas = map(list, zip(*(x.split(count, -1) for x in both), strict=True))
        return [x.flatten(1) for x in logits], [x.reshape(len(x), -1, 4) for x in deltas]


class Pooler:
    def __init__(self, module: ROIPooler, mode: Mode) -> None:
        self.module, self.roi_align = module, mode.kernels.roi_align
        first = module.level_poolers[0]
        self.pooling = Pooling(
            module.output_size[0], first.spatial_scale, first.sampling_ratio, first.aligned
        )

    def __call__(self, maps: list[Tensor], boxes: Tensor, step: int = 1) -> Tensor:
        """(N * R, C, P, P) for (N, R, 4) boxes, each from the level that suits its size."""
        module = self.module
        relative = area(boxes).clamp(min=0).sqrt() / module.canonical_box_size
        levels = (module.canonical_level + (relative + 1e-8).log2()).floor()
        levels = levels.clamp(module.min_level, module.max_level).long() - module.min_level
        return self.roi_align(maps, boxes, levels, self.pooling._replace(step=step))


class BoxHead:
    def __init__(self, heads: Any, mode: Mode) -> None:
        self.predictor = heads.box_predictor
        self.is_res5 = isinstance(heads, Res5ROIHeads)
        self.in_features = heads.in_features if self.is_res5 else heads.box_in_features
        self.pooler = Pooler(heads.pooler if self.is_res5 else heads.box_pooler, mode)
        modules = list(heads.res5) if self.is_res5 else [heads.box_head]
        self.first = layer(modules[0], mode)
        self.rest = Chain([layer(module, mode) for module in modules[1:]])

    def __call__(self, features: dict[str, Tensor], boxes: Tensor) -> Predictions:
        x = self.rest(self._begin([features[name] for name in self.in_features], boxes))
        x = x.movedim(1, -1).mean((1, 2), dtype=torch.float32) if self.is_res5 else x.float()
        outputs = *self.predictor(x), x.flatten(1)
        return Predictions(*(y.unflatten(0, boxes.shape[:2]) for y in outputs))

    def _begin(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        """Pool and run the first layer.

        res5 starts with two 1x1 convolutions, which commute with RoIAlign. They go first when the
        map has fewer cells than the regions have bins, and only the bins that they read are pooled.
        """
        block = self.first
        if not isinstance(block, Block) or block.shortcut is None:
            return block(self.pooler(maps, boxes))
        convs = block.first, block.shortcut
        steps = [conv.geometry.stride[0] for conv in convs]
        bins = self.pooler.pooling._replace(step=max(steps)).side ** 2
        if maps[0][0, 0].numel() >= bins * boxes.shape[1]:
            return block(self.pooler(maps, boxes))
        x, skipped = (
            self.pooler([F.conv2d(maps[0], conv.weight())], boxes, step)
            for conv, step in zip(convs, steps, strict=True)
        )
        return block.finish((x + block.first.bias().view(-1, 1, 1)).relu_(), skipped)
