"""Mask and keypoint losses on a padded batch.

Shapes: N images, R regions, K classes, J keypoints of an object, M the side of a head's maps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch
from .boxes import take
from .sampling import Sample

__all__ = ["keypoint_loss", "mask_loss"]


def mask_loss(logits: Tensor, regions: Sample, batch: Batch, num_old: int) -> Tensor:
    """Return Mask R-CNN's loss, over the regions that are positives of ground-truth boxes.

    A box with no mask counts as filled, unless its class is old and so has masks of its own.

    Args:
        logits: the mask head's (N, R, K or 1, M, M) output on `regions`.
        regions: the sampled regions.
        batch: holds the ground-truth masks.
        num_old: the number of old classes.
    """
    slot, counted = _labelled(regions, batch)
    classes, side = batch.classes.gather(1, slot), logits.shape[-1]
    masks = take(batch.masks.flatten(2), slot).view(-1, 1, *batch.masks.shape[2:])
    counted &= (classes >= num_old) | ~masks.flatten(1).all(1).view_as(slot)

    # Each mask spans its own box, so the centres of a region's cells are placed in that box.
    boxes = take(batch.boxes, slot)
    extent = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-6)
    start, end = ((regions.boxes[..., i : i + 2] - boxes[..., :2]) / extent for i in (0, 2))
    steps = (torch.arange(side, device=logits.device)[:, None] + 0.5) / side
    x, y = (2 * torch.lerp(start[:, :, None], end[:, :, None], steps) - 1).flatten(0, 1).unbind(-1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    wanted = F.grid_sample(masks.float(), grid, align_corners=False) >= 0.5

    own = classes.clamp(0, logits.shape[2] - 1)[..., None, None].expand(-1, -1, 1, side * side)
    own = logits.flatten(3).gather(2, own)[:, :, 0]
    error = F.binary_cross_entropy_with_logits(own, wanted.view_as(own).float(), reduction="none")
    return torch.where(counted, error.mean(-1), 0).sum() / counted.sum().clamp(min=1)


def keypoint_loss(logits: Tensor, regions: Sample, batch: Batch, normalizer: float | str) -> Tensor:
    """Return Keypoint R-CNN's loss, over the visible keypoints of the positive regions.

    Args:
        logits: the keypoint head's (N, R, J, M, M) output on `regions`.
        regions: the sampled regions.
        batch: holds the ground-truth keypoints.
        normalizer: "visible" to average over those keypoints, or the count to assume per image.
    """
    slot, counted = _labelled(regions, batch)
    side = logits.shape[-1]
    points = take(batch.keypoints.flatten(2), slot).unflatten(2, (-1, 3))
    start, end = regions.boxes[:, :, None, :2], regions.boxes[:, :, None, 2:]
    place = (points[..., :2] - start) / (end - start).clamp(min=1e-6)
    visible = ((place >= 0) & (place <= 1)).all(-1) & (points[..., 2] > 0) & counted[..., None]
    x, y = (place * side).clamp(0, side - 1).long().unbind(-1)
    error = -logits.flatten(3).log_softmax(-1).gather(3, (y * side + x)[..., None])[..., 0]
    count = visible.sum().clamp(min=1) if isinstance(normalizer, str) else normalizer * len(logits)
    return torch.where(visible, error, 0).sum() / count


def _labelled(regions: Sample, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each region's slot in the batch, and whether it is a positive of the box there.

    A region may also be a positive of a box that a method has added, beyond the batch's slots.
    """
    slots = batch.classes.shape[1]
    return regions.target.clamp(max=slots - 1), regions.positive & (regions.target < slots)
