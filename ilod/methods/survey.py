"""The teacher's look at a step's images, before anything is trained.

Shapes: N images, R regions of an image, M regions or cells in all, A anchors of a cell, K old and
new classes, D embedding channels, C channels and P the side of a prototype.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor

from ..modeling.batch import PADDING, Batch, Targets
from ..modeling.boxes import area, encode, intersection, take
from ..modeling.network import ModelOutputs, Regions
from ..modeling.sampling import around_objects, draw, match
from .prototypes import MOST_OBJECTS, image_key, pool_for_prototypes
from .region_cache import RegionCache

__all__ = ["Cells", "Examples", "Survey"]

# An image's regions are its best proposals, others drawn at random, and boxes on and near its
# objects. The last are the near misses that the old RPN does not make on a new class.
_BEST, _RANDOM, _ON_OBJECTS, _NEAR_OBJECTS = 14, 14, 8, 12
_NEAR = 0.25  # The standard deviation of their edges, in units of the object's side.
_POOLED = 2  # Of an image's labelled objects, and of its found ones, so many are kept whole.
# The survey ends once it has seen each image this often, or twice if that has taken many views.
_VIEWS, _MANY_VIEWS = 8, 256
_FOUND_SCORE = 0.8  # From this probability, the teacher is believed to have found an old object,
_FOUND_OVERLAP = 0.3  # unless this share of it or of a labelled box is common to both.

# An image's cells are those on its objects, those of the RPN's best anchors, and any others.
_CELLS_ON_OBJECTS, _BEST_CELLS, _RANDOM_CELLS = 24, 24, 48
_BEST_WITHIN = 4  # The noise on the logits that the best are chosen by, so that they vary.
_LEAST_WEIGHT = 1e-9  # Of a cell off the objects, in the draw of those on them.
_IMAGES_WITH_CELLS = 320
_ANCHOR_IOU = 0.6  # From here an anchor is a positive. Stock's 0.7 leaves small objects too few.
_REGRESSED_IOU = 0.4  # From here its deltas are to reach the object.


class Cells(NamedTuple):
    """M cells of the RPN's feature maps, with all that is needed to fit its outputs to them."""

    hidden: Tensor  # (M, D), the teacher's
    positive: Tensor  # (M, A): whether an anchor is on a labelled object
    negative: Tensor  # (M, A): whether it is away from them all
    near: Tensor  # (M, A): whether it is a positive, or nearly one
    deltas: Tensor  # (M, A, 4), which move such an anchor onto its object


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
        cache: is offered the pooled features of `examples`, in their order.
        with_cells: whether `cells` are wanted.

    Attributes:
        labelled: by class, the (C, P, P) features of regions on its labelled objects.
        found: by old class, those of the unlabelled objects that the teacher has found.
        others: those of proposals drawn at random.
        relabelled: the old classes that the step's own images have boxes of, and are complete for.
        examples: a few dozen regions of each image.
        cells: about a hundred cells of each of the first images, or None without a stock RPN.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        batches: Iterable[list[dict]],
        cache: RegionCache | None = None,
        with_cells: bool = True,
    ) -> None:
        self._cache = cache
        self.labelled: dict[int, list[Tensor]] = defaultdict(list)
        self.found: dict[int, list[Tensor]] = defaultdict(list)
        self.others: list[Tensor] = []
        self.relabelled: set[int] = set()
        self._seen: set = set()
        teacher, parts, cells, views = model.runtime().teacher, [], [], 0
        with_cells &= type(teacher.rpn) is RPN and teacher.rpn_head.hidden is not None
        for inputs in batches:
            batch = model.collate(inputs, training=True)
            features = teacher.backbone.run_rest(teacher.trunk_features(batch))
            wants_cells = with_cells and views < _IMAGES_WITH_CELLS
            hidden = teacher.rpn_hidden(features) if wants_cells else None
            outputs = ModelOutputs(teacher, batch, features, hidden)
            parts.append(self._look(inputs, outputs))
            if hidden is not None:
                cells.append(_cells(outputs, hidden))
            views += len(inputs)
            if views >= (_VIEWS if views < _MANY_VIEWS else 2) * len(self._seen):
                break
        self.examples = Examples(*map(torch.cat, zip(*parts, strict=True)))
        self.cells = Cells(*map(torch.cat, zip(*cells, strict=True))) if cells else None

    def _look(self, inputs: list[dict], outputs: ModelOutputs) -> Examples:
        batch, proposals = outputs.batch, outputs.proposals()
        objects, random = around_objects(batch, _ON_OBJECTS), draw(proposals, _RANDOM)
        near = around_objects(batch, _NEAR_OBJECTS, _NEAR)
        moved = [(x.boxes, x.classes != PADDING) for x in (objects, near)]
        parts = [x[:, :_BEST] for x in proposals], random, *moved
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
        examples, usable = _examples(outputs, regions, embedding)
        if self._cache is not None:
            pooled = outputs.network.box_heads[0].pool(outputs.features, regions.boxes)
            self._cache.offer(pooled[usable.flatten()])
        return Examples(*(x[usable] for x in examples))


def _keep(regions: list[Tensor], region: Tensor) -> None:
    if len(regions) < MOST_OBJECTS:
        regions.append(region.clone())


def _examples(
    outputs: ModelOutputs, regions: Regions, embedding: Tensor
) -> tuple[Examples, Tensor]:
    """Return (N, R, ...) examples, and (N, R) flags for those that are not to be ignored."""
    batch, network = outputs.batch, outputs.network
    matches = match(regions.boxes, batch.targets, network.model.roi_heads.proposal_matcher)
    background = batch.complete.shape[1]
    classes = torch.where(matches.positive, batch.classes.gather(1, matches.target), background)
    transform = network.box_heads[0].predictor.box2box_transform
    deltas = encode(regions.boxes, take(batch.boxes, matches.target), transform)
    complete = batch.complete[:, None].expand(-1, classes.shape[1], -1)
    usable = regions.valid & (matches.positive | matches.negative)
    return Examples(embedding, matches.iou, classes, deltas, complete), usable


def _cells(outputs: ModelOutputs, levels: list[Tensor]) -> Cells:
    """Draw some cells of the (N, D, H, W) maps of the RPN's hidden layer."""
    rpn, hidden = outputs.network.rpn, torch.cat([x.flatten(2) for x in levels], 2).mT
    anchors, batch = torch.cat(outputs.anchors), outputs.batch
    matches = match(anchors[None], batch.targets, rpn.anchor_matcher)
    valid = torch.cat(outputs.anchor_masks, 1)
    positive = (matches.positive | (matches.iou >= _ANCHOR_IOU)) & valid
    near = positive | (matches.iou >= _REGRESSED_IOU) & valid

    # Each class has an equal chance, or else one of large objects would take nearly all the cells.
    classes = batch.classes.gather(1, matches.target).clamp(min=0)
    counts = torch.zeros_like(batch.complete, dtype=torch.float).scatter_add_(
        1, classes, positive.float()
    )
    weights = positive / counts.gather(1, classes).clamp(min=1)

    def by_cell(x: Tensor) -> Tensor:
        return x.unflatten(1, (hidden.shape[1], -1))

    chance = torch.rand(hidden.shape[:2], device=hidden.device)
    anywhere = chance + by_cell(valid)[..., 0]
    keys = (
        (by_cell(weights).amax(2) + _LEAST_WEIGHT * anywhere) / -chance.log(),
        by_cell(torch.cat(outputs.objectness, 1)).amax(2) + _BEST_WITHIN * anywhere,
        anywhere,
    )
    sizes = (min(x, hidden.shape[1]) for x in (_CELLS_ON_OBJECTS, _BEST_CELLS, _RANDOM_CELLS))
    drawn = torch.cat([key.topk(n).indices for key, n in zip(keys, sizes, strict=True)], 1)
    images = torch.arange(len(drawn), device=drawn.device)[:, None]
    columns = positive, matches.negative & valid, near, matches.target
    *flags, target = (by_cell(x)[images, drawn] for x in columns)
    boxes = by_cell(anchors[None])[0, drawn], batch.boxes[images[..., None], target]
    deltas = encode(*boxes, rpn.box2box_transform)
    return Cells(*(x.flatten(0, 1) for x in (hidden[images, drawn], *flags, deltas)))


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
