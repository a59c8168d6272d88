"""A backbone as a frozen trunk and a trainable rest.

Teacher and student share the trunk's output, and a cache may stand in for it. A ResNet's trunk is
the stages that MODEL.BACKBONE.FREEZE_AT freezes. Any other backbone can declare one by subclassing
`SplitBackbone`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import FPN, Backbone, ResNet
from torch import Tensor, nn

from .layers import Layer, Mode, Plain, fast_layer, is_frozen

__all__ = ["BatchedBackbone", "Features", "SplitBackbone"]

Features = dict[str, Tensor]  # (N, C, H, W) maps by name.

_PIXELS = "pixels"


class SplitBackbone(Backbone):
    """The base class of a backbone that declares a frozen trunk.

    A subclass sets `trunk` and implements `forward_from_trunk`. If it has a method
    `load_pretrained(state, name)`, that receives the tensors of a first step's MODEL.WEIGHTS.

    Attributes:
        trunk: a Detectron2 `Backbone`, which maps normalised images to named feature maps. It must
            give the same features every time, so it has no trainable weights and no dropout.
            If it sets `per_image = True`, it sees each image without the padding of a batch, and
            its features are cached on a CPU.
    """

    trunk: Backbone

    def forward(self, images: Tensor) -> Features:
        """Map normalised (N, 3, H, W) images to the feature maps that `output_shape` describes."""
        return self.forward_from_trunk(self.trunk(images))

    def forward_from_trunk(self, features: Features) -> Features:
        """Run the trainable rest of the backbone on the trunk's feature maps."""
        raise NotImplementedError


class BatchedBackbone:
    """The fast form of a backbone, which can be run in two parts: its trunk, and the rest.

    Args:
        module: any Detectron2 backbone. One that is neither a ResNet nor a `SplitBackbone`, with or
            without FPN, has an empty trunk and runs as a module.
        mode: how to compute.
        depth: how many stages the trunk has. By default they are the leading ones that are frozen.

    Attributes:
        trunk: the modules of the trunk.
        per_image: whether the trunk must see each image by itself.
        trunk_strides: the stride of each feature map that the trunk hands to the rest.
    """

    def __init__(self, module: Backbone, mode: Mode, depth: int | None = None) -> None:
        has_pyramid = type(module) is FPN and not mode.hooked
        body = module.bottom_up if has_pyramid else module
        self._dtype, self._outputs = mode.kernels.dtype, list(body.output_shape())
        self._pyramid = _Pyramid(module, mode) if has_pyramid else None

        parts: list[nn.Module] = []  # The modules of the stages that may belong to the trunk.
        self._stages: list[Callable[[Features], Features]]
        strides: list[dict[str, int]] = [{}]
        if type(body) is ResNet and not mode.hooked:
            names, self._stages = ["stem", *body.stage_names], []
            for index, (source, name) in enumerate(zip([_PIXELS, *names], names, strict=False)):
                parts.append(getattr(body, name))
                kept = [x for x in names[:index] if x in self._outputs]
                layer = fast_layer(parts[-1], mode)
                self._stages.append(partial(_run_stage, layer, source, name, kept))
                strides.append({x: body._out_feature_strides[x] for x in (*kept, name)})
        elif isinstance(body, SplitBackbone) and not mode.hooked:
            parts, rest = [body.trunk], Plain(body, mode, body.forward_from_trunk)
            trunk: Any = body.trunk
            own = trunk.fast_form(mode) if hasattr(trunk, "fast_form") else Plain(trunk, mode)
            self._stages = [partial(_from_pixels, own), rest]
            strides.append({name: x.stride for name, x in body.trunk.output_shape().items()})
        else:
            self._stages = [partial(_from_pixels, Plain(body, mode))]
        self.depth = [*map(is_frozen, parts), False].index(False) if depth is None else depth
        self.trunk = nn.Sequential(*parts[: self.depth])
        self.per_image = any(getattr(part, "per_image", False) for part in self.trunk)
        self.trunk_strides = strides[min(self.depth, len(parts))]

    @torch.no_grad()
    def run_trunk(self, pixels: Tensor) -> Features:
        """Map normalised (N, 3, H, W) images to what `run_rest` takes."""
        features = {_PIXELS: pixels}
        for stage in self._stages[: self.depth]:
            features = stage(features)
        return features

    def run_rest(self, features: Features) -> Features:
        """Map the trunk's output to the backbone's."""
        for stage in self._stages[self.depth :]:
            features = stage(features)
        features = {name: features[name].to(self._dtype) for name in self._outputs}
        return self._pyramid(features) if self._pyramid else features


def _run_stage(layer: Layer, source: str, name: str, kept: list[str], maps: Features) -> Features:
    return {x: maps[x] for x in kept} | {name: layer(maps[source])}


def _from_pixels(module: Callable, features: Features) -> Features:
    return module(features[_PIXELS])


class _Pyramid:
    """The top-down pathway of an FPN."""

    def __init__(self, module: FPN, mode: Mode) -> None:
        self.module = module
        self.laterals = [fast_layer(conv, mode) for conv in module.lateral_convs]  # Coarsest first.
        self.outputs = [fast_layer(conv, mode) for conv in module.output_convs]
        self.top = None if module.top_block is None else Plain(module.top_block, mode)
        self.names = list(module.output_shape())

    def __call__(self, features: Features) -> Features:
        maps: list[Tensor] = []
        above = None
        sources = reversed(self.module.in_features)
        for name, lateral, output in zip(sources, self.laterals, self.outputs, strict=True):
            merged = lateral(features[name])
            if above is not None:
                merged = merged + F.interpolate(above, scale_factor=2.0, mode="nearest")
                merged = merged / 2 if self.module._fuse_type == "avg" else merged
            maps.insert(0, output(above := merged))
        if self.top is not None:
            available = dict(zip(self.names, maps, strict=False)) | features
            maps += self.top(available[self.module.top_block.in_feature])
        return dict(zip(self.names, maps, strict=True))
