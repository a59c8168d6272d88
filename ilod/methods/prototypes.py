"""What a model folder remembers of its classes: a few averages of their pooled features.

They are the box head's input, so the head can rehearse a class without any image of it. Those of a
frozen vision transformer are taken earlier, as `mosaic` describes.
Shapes: M prototypes, C channels, P the side of a pooled region.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.evaluation import inference_context
from torch import Tensor

from ..checkpoint.model_folder import ModelFolder
from ..checkpoint.weights import read_tensors, write_tensors
from ..errors import InputError
from ..modeling.backbone import Features
from ..modeling.batch import Batch
from ..modeling.heads import Predictions
from ..modeling.network import Network
from .mosaic import Mosaic, cut_patches, has_patches

__all__ = [
    "MOST_OBJECTS",
    "Prototypes",
    "classify_prototypes",
    "collect_prototypes",
    "image_key",
    "join",
    "pool_for_prototypes",
    "summarize",
]

MOST_OBJECTS = 128  # The most objects of a class that are looked at.
# A class gets as many prototypes as hold `_VALUES` numbers together, within these bounds.
_MOST, _FEWEST, _VALUES = 16, 4, 400_000
_FEWEST_OBJECTS = 3  # In a prototype, so that none gives away the features of one object.
_SIDE = 7  # Finer poolings are stored at this size.


class Prototypes(NamedTuple):
    """The prototypes of some classes."""

    classes: Tensor  # (M,)
    means: Tensor  # (M, C, P, P)
    spreads: Tensor  # (M, C): the standard deviation of each channel over the class's objects

    @classmethod
    def of(cls, weights: str) -> "Prototypes | None":
        """Read those in the model folder of some weights, if they have a folder and it has any."""
        folder = ModelFolder.of(weights)
        if folder is None or not (path := folder.prototypes).is_file():
            return None
        tensors = read_tensors(path)
        if tensors.keys() == set(cls._fields):
            found = cls(**tensors)
            if found.means.dim() == 4 and found.spreads.shape == found.means.shape[:2]:
                return found
        raise InputError(f"{path} is damaged (it holds other tensors). Delete it to go on without.")

    def without(self, classes: Collection[int]) -> "Prototypes | None":
        """Return those of the other classes, if there are any."""
        kept = ~torch.isin(self.classes, self.classes.new_tensor(list(classes)))
        return Prototypes(*(x[kept] for x in self)) if kept.any() else None

    def save(self, path: Path) -> None:
        """Write them to a .safetensors file."""
        write_tensors(path, self._asdict())


@torch.no_grad()
def collect_prototypes(
    model: Any,
    batches: Iterable[list[dict]],
    earlier: Prototypes | None,
    relabelled: Collection[int] = (),
) -> Prototypes | None:
    """Average the pooled features of the labelled objects in some batches.

    An object counts once, however often the batches repeat it. A class with fewer than three
    objects gets no prototype.

    Args:
        model: the `IncrementalRCNN` that has been trained.
        batches: lists of its input dicts.
        earlier: the teacher's prototypes.
        relabelled: old classes that need new ones. Reading ends once these and the new are done.

    Returns:
        `earlier` and the prototypes of the other classes, or None if there are none at all.
    """
    done = set(earlier.classes.tolist()) if earlier else set()
    old = set(range(model.num_old_classes)).difference(relabelled)
    pooled: dict[int, dict[Hashable, Tensor]] = defaultdict(dict)
    seen: set[Hashable] = set()
    with inference_context(model):
        network = model.runtime().student
        for inputs in batches:
            if len(done | old) == model.roi_heads.num_classes:
                break
            inputs = [x for x in inputs if set(x["instances"].gt_classes.tolist()) - done]
            inputs = [x for x in inputs if image_key(x) not in seen]
            if not inputs:
                continue
            seen.update(map(image_key, inputs))
            batch = model.collate(inputs, training=True)
            regions = pool_for_prototypes(network, batch, batch.boxes)
            # An object is known by its image and its place in the image's list.
            keys = product(map(image_key, inputs), range(batch.classes.shape[1]))
            for key, index, region in zip(
                keys, batch.classes.flatten().tolist(), regions, strict=True
            ):
                if index >= 0 and index not in done:
                    pooled[index].setdefault(key, region.to("cpu", torch.bfloat16))
                    done |= {index} if len(pooled[index]) == MOST_OBJECTS else set()
    return join([earlier, summarize({i: list(own.values()) for i, own in pooled.items()})])


def pool_for_prototypes(
    network: Network, batch: Batch, boxes: Tensor, features: Features | None = None
) -> Tensor:
    """Return the (N * R, C, P, P) features that a model's prototypes are averages of.

    Args:
        network: the model.
        batch: N images.
        boxes: (N, R, 4) regions in them.
        features: the backbone's maps, if they have been computed.
    """
    if has_patches(network):
        return cut_patches(network, batch, boxes)
    head = network.box_heads[0]
    features = features or network.backbone.run_rest(network.trunk_features(batch))
    regions = head.pooler([features[name] for name in head.in_features], boxes).float()
    return F.adaptive_avg_pool2d(regions, _SIDE) if regions.shape[-1] > _SIDE else regions


def classify_prototypes(network: Network, prototypes: Tensor, stage: int = 0) -> Predictions:
    """Return a model's (M, ...) predictions on (M, C, P, P) prototypes, at a cascade's `stage`."""
    head = network.box_heads[stage]
    if has_patches(network):
        mosaic = Mosaic(prototypes)
        return Predictions(*(x[0] for x in head(mosaic.features(network), mosaic.boxes(network))))
    if prototypes.shape[-1] != head.pooler.size:
        prototypes = F.interpolate(prototypes.float(), head.pooler.size)
    return head.of_pooled(prototypes.to(network.kernels.dtype, memory_format=torch.channels_last))


def summarize(objects: Mapping[int, Sequence[Tensor]]) -> Prototypes | None:
    """Return the prototypes of each class that has enough objects' (C, P, P) features."""
    return join(
        _summarize(index, torch.stack(list(own)).cpu())
        for index, own in sorted(objects.items())
        if len(own) >= _FEWEST_OBJECTS
    )


def join(parts: Iterable[Prototypes | None]) -> Prototypes | None:
    """Return the prototypes of all the parts, or None if there are none."""
    present = [[x.cpu() for x in part] for part in parts if part]
    return Prototypes(*map(torch.cat, zip(*present, strict=True))) if present else None


def image_key(item: dict) -> Hashable:
    """Return what tells an input dict's image from others."""
    return item.get("identity", item.get("image_id", object()))


def _summarize(index: int, regions: Tensor) -> Prototypes:
    """A few rounds of k-means by direction. Clusters that stay too small are given up."""
    points = regions.float().flatten(1)
    count = min(max(_VALUES // points.shape[1], _FEWEST), _MOST, len(points) // _FEWEST_OBJECTS)
    means = points[torch.linspace(0, len(points) - 1, count).long()]
    for turn in range(5 + count):
        members = F.one_hot((points @ F.normalize(means).T).argmax(1), len(means)).T.float()
        sizes = members.sum(1)
        means = members @ points / sizes.clamp(min=1)[:, None]
        if turn >= 4 and sizes.min() >= _FEWEST_OBJECTS:
            break
        if turn >= 4:
            means = means[torch.arange(len(means)) != sizes.argmin()]
    spread = regions.float().var(0, correction=0).mean((1, 2)).sqrt().expand(len(means), -1)
    means = means.view(-1, *regions.shape[1:])
    return Prototypes(torch.full((len(means),), index), means.bfloat16(), spread.bfloat16())
