"""Batched box arithmetic. Boxes are x0, y0, x1, y1 in pixels; leading axes broadcast."""

from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor, cat, maximum, minimum, randn_like

__all__ = [
    "area",
    "clip",
    "decode",
    "encode",
    "enlarge",
    "intersection",
    "iou_and_giou",
    "jitter",
    "pairwise_iou",
    "take",
]

_TINY = 1e-6  # Keeps the arithmetic on empty padding boxes finite.


def area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the (..., G, M) areas shared by (..., G, 4) and (..., M, 4) boxes."""
    a = first.movedim(-1, 0).contiguous()[..., :, None]
    b = second.movedim(-1, 0).contiguous()[..., None, :]
    width = minimum(a[2], b[2]).sub_(maximum(a[0], b[0])).clamp_(min=0)
    height = minimum(a[3], b[3]).sub_(maximum(a[1], b[1])).clamp_(min=0)
    return width.mul_(height)


def pairwise_iou(first: Tensor, second: Tensor, shared: Tensor | None = None) -> Tensor:
    """Return the (..., G, M) IoU of two sets of boxes. `shared` is their known `intersection`."""
    shared = intersection(first, second) if shared is None else shared
    union = (area(first)[..., :, None] + area(second)[..., None, :]).sub_(shared)
    return shared / union.clamp_(min=_TINY)


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (...) IoU and generalised IoU of each pair of (..., 4) boxes, with gradients."""
    low, high = minimum(first, second), maximum(first, second)
    overlap, hull = (low[..., 2:] - high[..., :2]).relu(), high[..., 2:] - low[..., :2]
    shared, hull = overlap[..., 0] * overlap[..., 1], hull[..., 0] * hull[..., 1]
    union = (area(first) + area(second) - shared).clamp(min=_TINY)
    return shared / union, shared / union - 1 + union / hull.clamp(min=_TINY)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (N, M, 4) boxes to their images, whose (N, 2) sizes are width and height."""
    return minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    """Scale (..., 4) boxes about their centres."""
    centre, size = _centre_and_size(boxes)
    return cat([centre - factor / 2 * size, centre + factor / 2 * size], -1)


def jitter(boxes: Tensor, deviation: float) -> Tensor:
    """Move the edges of (..., 4) boxes at random, by a standard `deviation` in units of a side."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes + deviation * randn_like(boxes).clamp(-3, 3) * cat([size, size], -1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return the (N, S, D) rows that an (N, S) index names among (N, M, D) values."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def encode(source: Tensor, target: Tensor, transform: Box2BoxTransform) -> Tensor:
    """Return the (..., 4) deltas that move the boxes `source` onto the boxes `target`."""
    centre, size = _centre_and_size(source)
    target_centre, target_size = _centre_and_size(target)
    size = size.clamp(min=_TINY)
    deltas = cat([(target_centre - centre) / size, (target_size.clamp(min=_TINY) / size).log()], -1)
    return _scaled(deltas, transform.weights)


def decode(source: Tensor, deltas: Tensor, transform: Box2BoxTransform) -> Tensor:
    """Return the (..., 4) boxes that `deltas` make of the boxes `source`."""
    centre, size = _centre_and_size(source)
    deltas = _scaled(deltas.clone(), [1 / weight for weight in transform.weights])
    centre = centre + deltas[..., :2] * size
    half = 0.5 * size * deltas[..., 2:].clamp(max=transform.scale_clamp).exp()
    return cat([centre - half, centre + half], -1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def _scaled(deltas: Tensor, factors: list[float]) -> Tensor:
    """Scale columns in place by Python numbers, since a tensor would be copied from the host."""
    for column, factor in zip(deltas.unbind(-1), factors, strict=True):
        if factor != 1:
            column.mul_(factor)
    return deltas
