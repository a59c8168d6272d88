"""Running a trunk that must see each image by itself, before the images are padded to a batch."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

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
        self.network = network
        self.cache = cache if network.model.device.type == "cpu" else None

    def __call__(self, inputs: list[dict]) -> list[dict]:
        """Return a model's input dicts, each with its "trunk_features"."""
        lacking = {i: item for i, item in enumerate(inputs) if "trunk_features" not in item}
        # Mirroring the features teaches as much as mirroring the image, and costs no second pass.
        # The cells stay in line with the image only if its width needs no padding.
        stride = self.network.model.backbone.size_divisibility
        mirrored = {
            i for i, x in lacking.items() if x.get("mirrored") and x["image"].shape[2] % stride == 0
        }
        images = {
            i: x["image"].flip(2) if i in mirrored else x["image"] for i, x in lacking.items()
        }
        # Only an image that has an identity is likely to come again. A video's frame has none.
        features = self._features(images, [i for i, x in lacking.items() if "identity" in x])
        for i in mirrored:
            features[i] = {name: x.flip(2) for name, x in features[i].items()}
        return [
            item | {"trunk_features": features[i]} if i in lacking else item
            for i, item in enumerate(inputs)
        ]

    def _features(self, images: dict[int, Tensor], to_cache: list[int]) -> dict[int, Features]:
        cache, keys, features = self.cache, {}, {}
        if cache is not None:
            keys = {i: cache.key(self._digest, images[i]) for i in to_cache}
            features = {i: maps for i, key in keys.items() if (maps := cache.load(key))}

        def compute(i: int) -> Features:
            maps = self._compute(images[i])
            return cache.store(keys[i], maps) if cache is not None and i in keys else maps

        missing = [i for i in images if i not in features]
        apply = _side_by_side if self.network.model.device.type == "cpu" else map
        return features | dict(zip(missing, apply(compute, missing), strict=True))

    def _compute(self, image: Tensor) -> Features:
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


def _side_by_side(function: Callable[[int], Features], items: Sequence[int]) -> list[Features]:
    """Map `function` over `items` at once, and share PyTorch's threads out among them.

    One image's operations are too small to keep several cores busy.
    """
    threads = torch.get_num_threads()
    if (workers := min(threads, len(items))) < 2:
        return list(map(function, items))

    def take_share() -> None:
        torch.get_num_threads()  # A thread's first use of PyTorch would undo the next line.
        torch.set_num_threads(threads // workers)

    try:
        with ThreadPoolExecutor(workers, initializer=take_share) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(threads)  # The workers have changed the default for new threads.
