"""Prototypes that are patches of a frozen trunk's features, and the mosaics that rehearse them.

A vision transformer's features never change, and all that learns comes after them. Its prototypes
are therefore taken there. Laid side by side they stand in for an image of the old classes, on which
the neck and the RPN can rehearse as well as the box head.

Shapes: N images, G slots for ground-truth boxes, M patches, C channels of all the trunk's maps
together, P the side of a patch in cells, R regions of a patch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..modeling.batch import Batch
from ..modeling.boxes import enlarge
from ..modeling.kernels import Pooling
from ..modeling.network import Network

__all__ = ["Mosaic", "cut_patches", "has_patches"]

_SIDE = 8
_CONTEXT = 1.3  # A patch is this much larger than its object.
_COLUMNS = 4
_JITTER = 0.1  # The standard deviation of a region's edges, as a share of a patch's side.


def has_patches(network: Network) -> bool:
    """Whether a model's prototypes are patches of its trunk, or else inputs of its box head."""
    trunk: Any = getattr(network.model.backbone, "trunk", None)
    if not getattr(trunk, "per_image", False):
        return False
    return len({shape.stride for shape in trunk.output_shape().values()}) == 1


def cut_patches(network: Network, batch: Batch, boxes: Tensor) -> Tensor:
    """Return the (N * G, C, P, P) patches around (N, G, 4) boxes in a batch's images."""
    trunk, maps = network.model.backbone.trunk, network.trunk_features(batch)
    if not network.backbone.per_image:  # Hooks keep the trunk from running apart.
        maps = trunk(network.normalize(batch).float())
    shapes = trunk.output_shape()
    pooling = Pooling(_SIDE, 1 / next(iter(shapes.values())).stride, 2, True)
    joined, boxes = torch.cat([maps[name] for name in shapes], 1), enlarge(boxes, _CONTEXT)
    levels = batch.classes.new_zeros(boxes.shape[:2])
    return network.kernels.roi_align([joined], boxes, levels, pooling)


class Mosaic:
    """One image's trunk features, made of (M, C, P, P) patches in a grid."""

    def __init__(self, patches: Tensor) -> None:
        self.count, self.side = len(patches), patches.shape[-1]
        self.columns = math.gcd(self.count, _COLUMNS)
        cells = patches.unflatten(0, (-1, self.columns)).permute(0, 3, 1, 4, 2)
        self.cells = cells.flatten(2, 3).flatten(0, 1)[None].movedim(-1, 1)

    def features(self, network: Network) -> dict[str, Tensor]:
        """Return the feature maps that a model's backbone makes of the mosaic."""
        backbone = network.model.backbone
        shapes = backbone.trunk.output_shape()
        parts = self.cells.split([shape.channels for shape in shapes.values()], 1)
        if not network.backbone.per_image:
            return backbone.forward_from_trunk(dict(zip(shapes, parts, strict=True)))
        maps = (part.to(network.kernels.dtype) for part in parts)
        return network.backbone.run_rest(dict(zip(shapes, maps, strict=True)))

    def boxes(self, network: Network, jittered: int = 0) -> Tensor:
        """Return the (1, M, 4) boxes of the objects, or (1, R * M, 4) if R are to be `jittered`."""
        side = self.side * next(iter(network.model.backbone.trunk.output_shape().values())).stride
        index = torch.arange(self.count, device=self.cells.device)
        corner = torch.stack([index % self.columns, index // self.columns], 1).float()
        boxes = enlarge(torch.cat([corner, corner + 1], 1), 1 / _CONTEXT)
        if jittered:
            boxes = boxes.repeat(jittered, 1)
            boxes += _JITTER * torch.randn_like(boxes).clamp(-3, 3)
        return side * boxes[None]
