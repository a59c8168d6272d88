"""The stock RPN head and RoI heads, run on a whole batch with the same count of regions each.

Shapes: N images, A anchors of a level, R regions, K classes, D embedding channels. The layers that
give logits and deltas run in fp32, since scores rounded to bf16 tie.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn

from .boxes import area
from .kernels import Pooling
from .layers import Block, Chain, Mode, Plain, fast_layer

__all__ = [
    "BoxHead",
    "InstanceHead",
    "Pooler",
    "Predictions",
    "RPNHead",
    "box_heads",
    "instance_heads",
]


class Predictions(NamedTuple):
    """A box head's outputs on R regions of each image."""

    logits: Tensor  # (N, R, K + 1), background last
    deltas: Tensor  # (N, R, 4K), or (N, R, 4) if the regression is class-agnostic
    embedding: Tensor  # (N, R, D), which the two above are linear in

    def split(self, count: int) -> tuple["Predictions", "Predictions"]:
        """Return the predictions on each image's first `count` regions, and those on the rest."""
        first, rest = zip(*(x.tensor_split([count], 1) for x in self), strict=True)
        return Predictions(*first), Predictions(*rest)


class RPNHead:
    """The fast form of an RPN's head. Any but the standard one is called as a module.

    Attributes:
        hidden: the standard head's layers before its two linear outputs, or else None.
    """

    def __init__(self, module: Any, mode: Mode) -> None:
        self.module, self.hooked = module, mode.hooked
        is_standard = type(module) is StandardRPNHead
        self.hidden = fast_layer(module.conv, mode) if is_standard else None
        self.whole = Plain(module, mode)

    def __call__(
        self, maps: list[Tensor], hidden: list[Tensor] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each level's (N, A) objectness logits and (N, A, 4) deltas, in anchor order.

        Args:
            maps: each level's (N, C, H, W) features.
            hidden: what the hidden layers make of each, if that has been computed already.
        """
        if self.hidden is None or self.hooked:
            logits, deltas = ([x.float().movedim(1, -1) for x in xs] for xs in self.whole(maps))
        else:
            convs = self.module.objectness_logits, self.module.anchor_deltas
            weight = torch.cat([conv.weight for conv in convs])
            bias = torch.cat([conv.bias for conv in convs])
            levels = hidden or map(self.hidden, maps)
            both = [F.conv2d(x.float(), weight, bias).movedim(1, -1) for x in levels]
            count = [conv.out_channels for conv in convs]
            logits, deltas = map(list, zip(*(x.split(count, -1) for x in both), strict=True))
        return [x.flatten(1) for x in logits], [x.reshape(len(x), -1, 4) for x in deltas]


class Pooler:
    """The fast form of a `ROIPooler`, or of a pooler of one map that has a batched `pool` method.

    Attributes:
        size: the side of a pooled region.
    """

    def __init__(self, module: Any, mode: Mode) -> None:
        self.module, self.roi_align, self.hooked = module, mode.kernels.roi_align, mode.hooked
        self.size = module.output_size[0]
        if isinstance(module, ROIPooler):
            first = module.level_poolers[0]
            self.pooling = Pooling(
                self.size, first.spatial_scale, first.sampling_ratio, first.aligned
            )

    def __call__(self, maps: list[Tensor], boxes: Tensor, step: int = 1) -> Tensor:
        """Pool each region from the level that suits its size.

        Args:
            maps: an (N, C, H, W) feature map for each level.
            boxes: (N, R, 4) regions.
            step: only every step-th bin is pooled.

        Returns:
            (N * R, C, P, P) features.
        """
        module = self.module
        if self.hooked:
            return module([x.float() for x in maps], list(map(Boxes, boxes))).to(maps[0].dtype)
        if not isinstance(module, ROIPooler):
            return module.pool(maps[0], boxes)
        relative = area(boxes).clamp(min=0).sqrt() / module.canonical_box_size
        levels = (module.canonical_level + (relative + 1e-8).log2()).floor()
        levels = levels.clamp(module.min_level, module.max_level).long() - module.min_level
        return self.roi_align(maps, boxes, levels, self.pooling._replace(step=step))


def box_heads(heads: Any, mode: Mode) -> list["BoxHead"]:
    """Return the box head of some stock RoI heads, or one for each stage of a cascade."""
    if isinstance(heads, Res5ROIHeads):
        body = [heads.res5] if mode.hooked else heads.res5
        return [BoxHead(heads.in_features, heads.pooler, body, heads.box_predictor, mode, True)]
    stages = [(heads.box_head, heads.box_predictor)]
    if isinstance(heads, CascadeROIHeads):
        stages = list(zip(heads.box_head, heads.box_predictor, strict=True))
    return [
        BoxHead(
            heads.box_in_features, heads.box_pooler, [head], predictor, mode, stages=len(stages)
        )
        for head, predictor in stages
    ]


class BoxHead:
    """Pools regions, and predicts their classes and box deltas.

    Args:
        in_features: the names of the feature maps to pool from.
        pooler, body, predictor: the stock modules, in the order in which they run.
        mode: how to compute.
        averaged: whether the body's output is averaged over space, as res5's is.
        stages: how many box heads share the backbone's gradient, in a cascade.
    """

    def __init__(
        self,
        in_features: list[str],
        pooler: ROIPooler,
        body: Sequence[nn.Module],
        predictor: Any,
        mode: Mode,
        averaged: bool = False,
        stages: int = 1,
    ) -> None:
        self.in_features, self.pooler, self.predictor = in_features, Pooler(pooler, mode), predictor
        self.averaged, self.stages = averaged, stages
        self.first = fast_layer(body[0], mode)
        self.rest = Chain([fast_layer(module, mode) for module in body[1:]])

    def __call__(self, features: dict[str, Tensor], boxes: Tensor) -> Predictions:
        """Return the predictions on (N, R, 4) boxes."""
        return Predictions(
            *(y.unflatten(0, boxes.shape[:2]) for y in self._finish(self.body(features, boxes)))
        )

    def pool(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return the (N * R, C, P, P) features of (N, R, 4) boxes, in the bins that the body reads.

        A res5 that starts with a stride reads every second one.
        """
        step = min(self._steps(), default=1)
        return self.pooler([features[name] for name in self.in_features], boxes, step)

    def _steps(self) -> list[int]:
        """The strides of the two 1x1 convolutions that a res5 starts with, or none."""
        block = self.first
        if not isinstance(block, Block) or block.shortcut is None:
            return []
        return [conv.geometry.stride[0] for conv in (block.first, block.shortcut)]

    def of_pooled(self, pooled: Tensor) -> Predictions:
        """Return the (M, ...) predictions on (M, C, P, P) regions that are already pooled."""
        return Predictions(*self._finish(self.rest(self.first(pooled))))

    def _finish(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.movedim(1, -1).mean((1, 2), dtype=torch.float32) if self.averaged else x.float()
        return *self.predictor(x), x.flatten(1)

    def body(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return the (N * R, ...) output of the layers before the predictor."""
        maps = [features[name] for name in self.in_features]
        if self.stages == 1:
            return self.rest(self._begin(maps, boxes))
        # A cascade's stages share the backbone's gradient equally.
        pooled = self.pooler(maps, boxes)
        return self.rest(self.first(torch.lerp(pooled.detach(), pooled, 1 / self.stages)))

    def _begin(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        """Pool and run the first layer.

        res5 starts with two 1x1 convolutions, which commute with RoIAlign. They go first when the
        map has fewer cells than the regions have bins, and only the bins that they read are pooled.
        """
        block: Any = self.first
        if not (steps := self._steps()):
            return block(self.pooler(maps, boxes))
        convs = block.first, block.shortcut
        bins = self.pooler.pooling._replace(step=max(steps)).side ** 2
        if maps[0][0, 0].numel() >= bins * boxes.shape[1]:
            return block(self.pooler(maps, boxes))
        x, skipped = (
            self.pooler([F.conv2d(maps[0], conv.weight())], boxes, step)
            for conv, step in zip(convs, steps, strict=True)
        )
        return block.finish((x + block.first.bias().view(-1, 1, 1)).relu_(), skipped)


def instance_heads(heads: Any, box_head: BoxHead, mode: Mode) -> dict[str, "InstanceHead"]:
    """Return the "mask" and "keypoint" heads of some stock RoI heads, where they have them."""
    kinds = [kind for kind in ("mask", "keypoint") if getattr(heads, f"{kind}_on", False)]
    return {kind: InstanceHead(heads, kind, box_head, mode) for kind in kinds}


class InstanceHead:
    """A mask or keypoint head with its pooler. In C4 it reads the output of res5."""

    def __init__(self, heads: Any, kind: str, box_head: BoxHead, mode: Mode) -> None:
        head = getattr(heads, f"{kind}_head")
        self.layers = Plain(head, mode, head.layers)
        self.res5 = box_head if isinstance(heads, Res5ROIHeads) else None
        if self.res5 is None:
            self.in_features = getattr(heads, f"{kind}_in_features")
            self.pooler = Pooler(getattr(heads, f"{kind}_pooler"), mode)

    def __call__(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return (N, R, C, M, M) logits, with a map for each class or each keypoint."""
        if self.res5 is None:
            x = self.pooler([features[name] for name in self.in_features], boxes)
        else:
            x = self.res5.body(features, boxes)
        return self.layers(x).float().unflatten(0, boxes.shape[:2])
