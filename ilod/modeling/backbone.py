"""A stock backbone as a list of stages, so that two models can share the first few."""

import torch
import torch.nn.functional as F
from detectron2.modeling import FPN, Backbone, ResNet
from torch import Tensor, nn

from .layers import Mode, Plain, layer

__all__ = ["StagedBackbone"]

Features = dict[str, Tensor]


class StagedBackbone:
    """Any backbone other than a ResNet, with or without FPN, has no stages and runs as a module."""

    def __init__(self, module: Backbone, mode: Mode) -> None:
        body = module.bottom_up if type(module) is FPN else module
        self.dtype = mode.kernels.dtype
        self.pyramid = _Pyramid(module, mode) if type(module) is FPN else None
        self.outputs = list(body.output_shape())
        names = ["stem", *body.stage_names] if type(body) is ResNet else []
        self.modules = {name: getattr(body, name) for name in names}
        self.stages = {name: layer(stage, mode) for name, stage in self.modules.items()}
        self.whole = None if names else Plain(body, mode)

    def shared_depth(self, other: "StagedBackbone") -> int:
        """How many leading stages are frozen and equal in both. This waits for the device."""
        pairs = zip(self.modules.values(), other.modules.values(), strict=False)
        same = [_frozen(a) and _frozen(b) and _equal(a, b) for a, b in pairs]
        return [*same, False].index(False)

    def trunk(self, pixels: Tensor, depth: int, done: Features | None = None) -> Features:
        """The results of the first `depth` stages, in order, going on from those in `done`."""
        done = dict(done or {})
        for name in list(self.stages)[len(done) : depth]:
            done[name] = self.stages[name](next(reversed(done.values()), pixels))
        return done

    def __call__(self, pixels: Tensor, trunk: Features | None = None) -> Features:
        found = self.whole(pixels) if self.whole else self.trunk(pixels, len(self.stages), trunk)
        features = {name: found[name].to(self.dtype) for name in self.outputs}
        return self.pyramid(features) if self.pyramid else features


class _Pyramid:
    def __init__(self, module: FPN, mode: Mode) -> None:
        self.module = module
        self.laterals = [layer(conv, mode) for conv in module.lateral_convs]  # Coarsest first.
        self.outputs = [layer(conv, mode) for conv in module.output_convs]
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


def _frozen(module: nn.Module) -> bool:
    tracks = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())
    return not tracks and not any(weight.requires_grad for weight in module.parameters())


def _equal(first: nn.Module, second: nn.Module) -> bool:
    a, b = first.state_dict(), second.state_dict()
    same_layers = repr(first) == repr(second)
    return same_layers and all(torch.equal(value, b[key]) for key, value in a.items())
