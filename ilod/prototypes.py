"""What a model folder remembers of its classes: a few averages of their pooled features.

They are the box head's input, so the head can rehearse a class without any picture of it.
Shapes: M prototypes, C channels, P the side of a pooled region.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.evaluation import inference_context
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from .data.identity import content_hash
from .errors import InputError
from .files import write_bytes
from .model_folder import ModelFolder
from .modeling.batch import Layout, collate

__all__ = ["Prototypes", "collect_prototypes"]

_OBJECTS = 128  # Of each class are looked at ...
_MOST, _FEWEST, _VALUES = 16, 4, 400_000  # ... and averaged into as many as have so many values.
_FEWEST_OBJECTS = 3  # In a prototype, so that none gives away the features of one object.
_SIDE = 7  # Finer poolings are stored at this size.


class Prototypes(NamedTuple):
    classes: Tensor  # (M,)
    means: Tensor  # (M, C, P, P)
    spreads: Tensor  # (M, C): the standard deviation of each channel over the class's objects

    @classmethod
    def of(cls, weights: str) -> "Prototypes | None":
        """Those in the model folder of these weights, if they have one and it has any."""
        folder = ModelFolder.of(weights)
        if folder is None or not (path := folder.prototypes).is_file():
            return None
        try:
            found = cls(**load_file(path))
            if found.means.dim() != 4 or found.spreads.shape != found.means.shape[:2]:
                raise TypeError("its tensors have the wrong shapes")
        except (SafetensorError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to go on without.") from error
        return found

    def save(self, path: Path) -> None:
        write_bytes(path, save({name: x.contiguous() for name, x in self._asdict().items()}))


@torch.no_grad()
def collect_prototypes(
    model: Any, batches: Iterable[list[dict]], earlier: Prototypes | None
) -> Prototypes | None:
    """Average the pooled features of the labelled objects in some batches.

    An object counts once, however often the batches repeat it. A class with fewer than three
    objects gets no prototype.

    Returns:
        `earlier` and the prototypes of the other classes, or None if there are none at all.
    """
    done = set(earlier.classes.tolist()) if earlier else set()
    old = set(range(model.num_old_classes))
    layout = Layout(model.roi_heads.num_classes, model.backbone.size_divisibility)
    pooled: dict[int, dict[Hashable, Tensor]] = defaultdict(dict)
    with inference_context(model):
        network = model.runtime().student
        head = network.box_heads[0]
        for inputs in batches:
            if len(done | old) == layout.num_classes:
                break
            inputs = [x for x in inputs if set(x["instances"].gt_classes.tolist()) - done]
            if not inputs:
                continue
            batch = collate(inputs, model.device, layout)
            features = network.backbone(network.normalize(batch))
            regions = head.pooler([features[name] for name in head.in_features], batch.boxes)
            regions = F.adaptive_avg_pool2d(regions.float(), min(regions.shape[-1], _SIDE))
            # An object is known by its image and its place in the image's list.
            keys = product(map(_image_key, inputs), range(batch.classes.shape[1]))
            for key, index, region in zip(
                keys, batch.classes.flatten().tolist(), regions, strict=True
            ):
                if index >= 0 and index not in done:
                    pooled[index].setdefault(key, region.to("cpu", torch.bfloat16))
                    done |= {index} if len(pooled[index]) == _OBJECTS else set()
    parts = [
        _summarize(index, torch.stack(list(own.values())))
        for index, own in sorted(pooled.items())
        if len(own) >= _FEWEST_OBJECTS
    ]
    parts = [earlier, *parts] if earlier else parts
    return Prototypes(*map(torch.cat, zip(*parts, strict=True))) if parts else None


def _image_key(item: dict) -> Hashable:
    file = Path(item.get("file_name", ""))
    return content_hash(file) if file.is_file() else item.get("image_id", object())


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
