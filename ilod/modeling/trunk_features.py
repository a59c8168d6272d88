"""Running a trunk that must see each image by itself, before the images are padded to a batch."""

import hashlib
from functools import cached_property, partial
from typing import Any

import torch

from ..data.feature_cache import FeatureCache
from .backbone import Features
from .batch import BatchSpec, collate
from .network import Network

__all__ = ["TrunkFeatures"]


class TrunkFeatures:
    """Gives input dicts the output of a network's trunk, from a cache where it can.

    Args:
        network: the fast form of a model whose backbone has a `per_image` trunk.
        cache: serves the images of datasets on a CPU, or is None. A GPU computes faster than it
            could read them.
    """

    def __init__(self, network: Network, cache: FeatureCache | None) -> None:
        self.network, self.cache = network, cache

    def __call__(self, item: dict) -> dict:
        """Return a model's input dict with its "trunk_features"."""
        if "trunk_features" in item:
            return item
        image, model = item["image"], self.network.model
        # Mirroring the features teaches as much as mirroring the image, and costs no second pass.
        # The cells stay in line with the image only if its width needs no padding.
        mirrored = item.get("mirrored") and image.shape[2] % model.backbone.size_divisibility == 0
        image = image.flip(2) if mirrored else image
        # Only an image that has an identity is likely to come again. A video's frame has none.
        if self.cache is None or "identity" not in item or model.device.type != "cpu":
            features = self._compute(image)
        else:
            features = self.cache.get(self._digest, image, partial(self._compute, image))
        if mirrored:
            features = {name: x.flip(2) for name, x in features.items()}
        return item | {"trunk_features": features}

    def _compute(self, image: torch.Tensor) -> Features:
        model: Any = self.network.model
        spec = BatchSpec(0, divisibility=model.backbone.size_divisibility)
        with torch.autocast(model.device.type, enabled=False):
            features = self.network.trunk_features(collate([{"image": image}], model.device, spec))
        return {name: x[0].to(self.network.kernels.dtype) for name, x in features.items()}

    @cached_property
    def _digest(self) -> str:
        """A hash of the trunk's layers, weights and outputs, and of how it is run."""
        model, trunk = self.network.model, self.network.backbone.trunk
        described = trunk, self.network.backbone.trunk_strides, self.network.kernels.dtype
        digest = hashlib.sha256(repr(described).encode())
        for tensor in model.pixel_mean, model.pixel_std, *trunk.parameters(), *trunk.buffers():
            digest.update(tensor.detach().to(torch.float32, copy=True).contiguous().numpy().data)
        return digest.hexdigest()
