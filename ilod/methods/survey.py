"""The teacher's look at a step's images, before anything is trained.

Shapes: N images, R regions of an image, M regions in all, K old and new classes, D embedding
channels, C channels and P the side of a prototype.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..modeling.batch import PADDING, Batch, Targets
from ..modeling.boxes import area, encode, intersection, take
from ..modeling.network import ModelOutputs, Regions
from ..modeling.sampling import around_objects, draw, match
from .prototypes import MOST_OBJECTS, image_key, pool_for_prototypes

__all__ = ["Examples", "Survey"]

# An image's regions are its best proposals, others drawn at random, and boxes on its objects.
_BEST, _RANDOM, _ON_OBJECTS = 16, 20, 12
_POOLED = 2  # Of an image's labelled objects, and of its found ones, so many are kept whole.
_VIEWS = 8  # The survey ends once it has seen each image so often.
_FOUND_SCORE = 0.8  # From this probability, the teacher is believed to have found an old object,
_FOUND_OVERLAP = 0.3  # unless this share of it or of a labelled box is common to both.


class Examples(NamedTuple):
    """M regions, with all that is needed to fit the box predictor to them."""

    embedding: Tensor  # (M, D), the teacher's
    iou: Tensor  # (M,), with the nearest labelled box
    classes: Tensor  # (M,): that box's class if the region is a positive, and otherwise K
    deltas: Tensor  # (M, 4), which move a positive onto that box
    complete: Tensor  # (M, K), of the region's image


class Survey:
    """What the teacher sees in some training images.

    Args:
        model: an `IncrementalRCNN` that has a teacher, in training mode.
        batches: lists of its input dicts.

    Attributes:
        labelled: by class, the (C, P, P) features of regions on its labelled objects.
        found: by old class, those of the unlabelled objects that the teacher has found.
        others: those of proposals drawn at random.
        relabelled: the old classes that the step's own images have boxes of, and are complete for.
        examples: a few dozen regions of each image.
    """

    @torch.no_grad()
    def __init__(self, model: Any, batches: Iterable[list[dict]]) -> None:
        self.labelled: dict[int, list[Tensor]] = defaultdict(list)
        self.found: dict[int, list[Tensor]] = defaultdict(list)
        self.others: list[Tensor] = []
        self.relabelled: set[int] = set()
        self._seen: set = set()
        teacher, parts, views = model.runtime().teacher, [], 0
        for inputs in batches:
            batch = model.collate(inputs, training=True)
            features = teacher.backbone.run_rest(teacher.trunk_features(batch))
            parts.append(self._look(inputs, ModelOutputs(teacher, batch, features)))
            if (views := views + len(inputs)) >= _VIEWS * len(self._seen):
                break
        self.examples = Examples(*map(torch.cat, zip(*parts, strict=True)))

    def _look(self, inputs: list[dict], outputs: ModelOutputs) -> Examples:
        batch, proposals = outputs.batch, outputs.proposals()
        objects, random = around_objects(batch, _ON_OBJECTS), draw(proposals, _RANDOM)
        parts = [x[:, :_BEST] for x in proposals], random, (objects.boxes, objects.classes >= 0)
        regions = Regions(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))
        logits, _, embedding = outputs.classify(regions.boxes)

        found = _old_objects(batch, regions, logits)
        boxes = torch.cat([random.boxes[:, :1], objects.boxes[:, :_POOLED], found.boxes], 1)
        pooled = pool_for_prototypes(outputs.network, batch, boxes, outputs.features)
        pooled = pooled.to("cpu", torch.bfloat16).unflatten(0, boxes.shape[:2])
        columns = objects.classes[:, :_POOLED].tolist(), found.classes.tolist()
        for item, own, labels, guesses in zip(inputs, pooled, *columns, strict=True):
            _keep(self.others, own[0])
            for index, region in zip(labels, own[1:], strict=False):
                if index != PADDING:
                    _keep(self.labelled[index], region)
            # A prototype is stored, so it must not be made of one object that was seen three times.
            for index, region in zip(guesses, own[1 + _POOLED :], strict=True):
                if index != PADDING and image_key(item) not in self._seen:
                    _keep(self.found[index], region)
            self._seen.add(image_key(item))
            if not item.get("replayed"):
                boxed = set(item["instances"].gt_classes.tolist())
                complete = boxed.intersection(item.get("complete_classes", ()))
                self.relabelled |= complete.intersection(range(outputs.num_classes))
        return _examples(outputs, regions, embedding)


def _keep(regions: list[Tensor], region: Tensor) -> None:
    if len(regions) < MOST_OBJECTS:
        regions.append(region.clone())


def _examples(outputs: ModelOutputs, regions: Regions, embedding: Tensor) -> Examples:
    batch, network = outputs.batch, outputs.network
    matches = match(regions.boxes, batch.targets, network.model.roi_heads.proposal_matcher)
    background = batch.complete.shape[1]
    classes = torch.where(matches.positive, batch.classes.gather(1, matches.target), background)
    transform = network.box_heads[0].predictor.box2box_transform
    deltas = encode(regions.boxes, take(batch.boxes, matches.target), transform)
    complete = batch.complete[:, None].expand(-1, classes.shape[1], -1)
    usable = regions.valid & (matches.positive | matches.negative)
    return Examples(*(x[usable] for x in (embedding, matches.iou, classes, deltas, complete)))


def _old_objects(batch: Batch, regions: Regions, logits: Tensor) -> Targets:
    """Return the best region of each image's likeliest old classes, or else padding.

    A region on or around a labelled object does not count, since there the teacher errs most.
    """
    scores = logits.softmax(-1)[..., :-1]
    smaller = torch.minimum(area(batch.boxes)[:, :, None], area(regions.boxes)[:, None])
    touches = intersection(batch.boxes, regions.boxes) > _FOUND_OVERLAP * smaller
    is_apart = ~(touches & (batch.classes != PADDING)[..., None]).any(1) & regions.valid
    scores = scores * is_apart[..., None] * ~batch.complete[:, None, : scores.shape[2]]
    scores, best = scores.max(1)
    scores, classes = scores.topk(min(_POOLED, scores.shape[1]))
    boxes = take(regions.boxes, best.gather(1, classes))
    return Targets(boxes, classes.masked_fill(scores < _FOUND_SCORE, PADDING))
