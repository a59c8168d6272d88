"""Matching anchors and proposals to the ground truth, and drawing the ones to train on.

The rules are Detectron2's, for a whole batch at once. Shapes: N images, G slots for ground-truth
boxes, M candidates, S samples.
"""

from typing import NamedTuple

import torch
from detectron2.modeling.matcher import Matcher
from torch import Tensor

from .batch import CROWD, PADDING, Batch, Targets
from .boxes import area, clip, intersection, jitter, pairwise_iou, take
from .dense_rpn import DenseRPN
from .network import ModelOutputs, Regions

__all__ = [
    "Matches",
    "Sample",
    "Samples",
    "around_objects",
    "draw",
    "inside_image",
    "match",
    "rematch",
    "sample",
]

_CHUNK = 16  # Ground-truth boxes per pass, which bounds the (N, G, M) overlap matrices.
_JITTER = 0.13  # Of a side. A box that is moved so has an IoU of about 0.7 with its object.
_CROWDED = 0.5  # A candidate with more of its area than this in a crowd is not background.


class Matches(NamedTuple):
    """How each of (N, M) candidates is labelled. One that is neither kind is ignored."""

    target: Tensor  # The slot of the ground-truth box that it overlaps most.
    iou: Tensor
    positive: Tensor
    negative: Tensor


class Sample(NamedTuple):
    """The S candidates drawn from each image. Every field is (N, S), and `boxes` (N, S, 4).

    Positives come first, and the padding, where `valid` is False, repeats valid candidates.
    """

    indices: Tensor  # Among the candidates.
    boxes: Tensor
    valid: Tensor
    positive: Tensor
    target: Tensor
    iou: Tensor


class Samples(NamedTuple):
    """The anchors that the RPN's losses count, and the regions that the box head's count."""

    anchors: Sample | None  # None if the model has no RPN, or one that counts every anchor.
    regions: Sample


@torch.no_grad()
def sample(outputs: ModelOutputs, targets: Targets) -> Samples:
    """Draw the anchors for the RPN's losses and the regions for the box head's."""
    needs_anchors = outputs.objectness and not isinstance(outputs.network.rpn, DenseRPN)
    anchors = _sample_anchors(outputs, targets) if needs_anchors else None
    return Samples(anchors, _sample_regions(outputs, targets))


def _sample_anchors(outputs: ModelOutputs, targets: Targets) -> Sample:
    rpn, sizes = outputs.network.rpn, outputs.batch.sizes
    anchors = torch.cat(outputs.anchors)[None]
    matches = match(anchors, targets, rpn.anchor_matcher)
    # Anchors on the padding would crowd out the negatives that teach something.
    matches.negative.logical_and_(torch.cat(outputs.anchor_masks, 1))
    allowed = inside_image(anchors, sizes, rpn.anchor_boundary_thresh)
    candidates = Regions(anchors.expand(len(sizes), -1, -1), allowed)
    return _choose(candidates, matches, rpn.batch_size_per_image, rpn.positive_fraction)


def inside_image(anchors: Tensor, sizes: Tensor, margin: float) -> Tensor:
    """Return (N, A) flags for the anchors that MODEL.RPN.BOUNDARY_THRESH lets the RPN train on.

    Args:
        anchors: (1, A, 4) boxes.
        sizes: (N, 2), each image's width and height.
        margin: how far an anchor may reach beyond its image. If it is negative, all are allowed.
    """
    if margin < 0:
        return sizes.new_ones(len(sizes), anchors.shape[1], dtype=torch.bool)
    return ((anchors[..., :2] >= -margin) & (anchors[..., 2:] < sizes[:, None] + margin)).all(2)


def _sample_regions(outputs: ModelOutputs, targets: Targets) -> Sample:
    heads = outputs.network.model.roi_heads
    candidates = outputs.training_proposals
    if heads.proposal_append_gt:
        candidates = Regions(
            torch.cat([candidates.boxes, targets.boxes], 1),
            torch.cat([candidates.valid, targets.classes >= 0], 1),
        )
    matches = match(candidates.boxes, targets, heads.proposal_matcher)
    return _choose(candidates, matches, heads.batch_size_per_image, heads.positive_fraction)


@torch.no_grad()
def rematch(regions: Sample, boxes: Tensor, targets: Targets, matcher: Matcher) -> Sample:
    """Label `regions` for a cascade's next stage, once a stage has moved them to `boxes`."""
    target, iou, positive, negative = match(boxes, targets, matcher)
    valid = regions.valid & (area(boxes) > 0) & (positive | negative)
    return Sample(regions.indices, boxes, valid, positive & valid, target, iou)


def match(boxes: Tensor, targets: Targets, matcher: Matcher) -> Matches:
    """Label (N or 1, M, 4) candidate boxes by the thresholds of `matcher`."""
    shape = len(targets.boxes), boxes.shape[1]
    iou, target = boxes.new_zeros(shape), targets.classes.new_zeros(shape)
    in_crowd, is_best = boxes.new_zeros(shape), boxes.new_zeros(shape)
    for start in range(0, targets.classes.shape[1], _CHUNK):
        labelled, classes = (x[:, start : start + _CHUNK] for x in targets)
        shared = intersection(labelled, boxes)
        in_crowd += ((classes == CROWD).to(shared.dtype)[:, None] @ shared)[:, 0]
        overlaps = pairwise_iou(labelled, boxes, shared)
        overlaps *= (classes >= 0).to(shared.dtype)[..., None]
        value, slot = overlaps.max(1)
        target = torch.where(value > iou, slot + start, target)
        iou = torch.maximum(value, iou)
        if matcher.allow_low_quality_matches:
            # A box that overlaps nothing has no best candidate; in Detectron2 all would tie.
            best = overlaps.amax(2, keepdim=True).clamp_(min=1e-12)
            is_best += overlaps.ge_(best).amax(1)

    positive, negative = is_best > 0, torch.zeros_like(is_best, dtype=torch.bool)
    bands = zip(matcher.labels, matcher.thresholds, matcher.thresholds[1:], strict=False)
    for label, low, high in bands:
        if label >= 0:
            (positive if label else negative).logical_or_((iou >= low) & (iou < high))
    negative &= ~positive & (in_crowd <= _CROWDED * area(boxes))
    return Matches(target, iou, positive, negative)


def _choose(candidates: Regions, matches: Matches, count: int, positive_fraction: float) -> Sample:
    positive, negative = matches.positive & candidates.valid, matches.negative & candidates.valid
    key = torch.rand(positive.shape, device=positive.device)
    quota = min(int(count * positive_fraction), key.shape[1])
    drawn, index = torch.where(positive, key, -1).topk(quota, sorted=False)
    key = torch.where(negative, key, -1).scatter_reduce_(1, index, 3.0 * (drawn >= 0) - 1, "amax")
    index, valid = _top(key, count)
    chosen = (x.gather(1, index) for x in (matches.target, matches.iou))
    return Sample(
        index, take(candidates.boxes, index), valid, positive.gather(1, index) & valid, *chosen
    )


@torch.no_grad()
def draw(regions: Regions, count: int) -> Regions:
    """Draw `count` of each image's valid regions, at random and without replacement."""
    key = torch.rand(regions.valid.shape, device=regions.valid.device)
    index, valid = _top(torch.where(regions.valid, key, -1), count)
    return Regions(take(regions.boxes, index), valid)


@torch.no_grad()
def around_objects(batch: Batch, count: int, deviation: float = _JITTER) -> Targets:
    """Return `count` boxes near each image's objects, taken in turn, and their classes.

    Their edges are moved by a standard `deviation`, in units of a side. The class is PADDING if the
    image has no object.
    """
    key = torch.rand(batch.classes.shape, device=batch.classes.device)
    index, valid = _top(torch.where(batch.classes >= 0, key, -1), key.shape[1])
    turns = torch.arange(count, device=key.device) % valid.sum(1, keepdim=True).clamp(min=1)
    index = index.gather(1, turns)
    boxes = clip(jitter(take(batch.boxes, index), deviation), batch.sizes)
    usable = valid[:, :1] & (boxes[..., 2:] > boxes[..., :2]).all(-1)
    return Targets(boxes, torch.where(usable, batch.classes.gather(1, index), PADDING))


def _top(key: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the highest keys, and which of them are not negative.

    The other slots repeat those in turn, so that a trainable BatchNorm never sees padding.
    """
    key, index = key.topk(min(count, key.shape[1]))
    valid = key >= 0
    slots = torch.arange(key.shape[1], device=key.device)
    return index.gather(1, slots % valid.sum(1, keepdim=True).clamp(min=1)), valid
