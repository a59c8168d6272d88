"""Detectron2's test resizing, as tensor operations that a trace keeps general in the size.

Pillow's bilinear filter widens when it shrinks, and rounds to bytes between its two passes.
Neither `interpolate` nor ONNX's Resize does both, so its fixed-point arithmetic is spelled out.
Sizes are tensors of shape (1,): a trace would keep a Python number as a constant, and the ONNX
exporter lowers a 0-d double to single precision.
"""

import torch
from torch import Tensor

__all__ = ["resize_shortest_edge", "size_of"]

_ONE = 1 << 22  # Pillow's fixed-point 1.


def size_of(image: Tensor) -> Tensor:
    """Return the height and width of an (H, W, C) image, as a tensor."""
    sizes = image.shape[:2]
    return torch.stack(sizes) if torch.jit.is_tracing() else torch.tensor(sizes)  # type: ignore[arg-type]


def resize_shortest_edge(image: Tensor, min_size: int, max_size: int) -> Tensor:
    """Resize (H, W, C) uint8 as `ResizeShortestEdge` does. A `min_size` of 0 keeps the size."""
    if min_size == 0:
        return image
    old = size_of(image).double()
    # `number / tensor` would multiply by a reciprocal, and so round some halves the other way.
    shortest, longest = old.new_tensor([min_size]), old.new_tensor([max_size])
    shorter = old.amin(0, keepdim=True)
    new = old * (shortest / shorter)
    is_shortest = (old == shorter).double()
    new = is_shortest * shortest + (1 - is_shortest) * new
    new = new * (longest / new.amax(0, keepdim=True)).clamp(max=1)
    new = (new + 0.5).floor().clamp(min=1)
    narrowed = _resize_rows(image.transpose(0, 1), old[1:], new[1:]).transpose(0, 1)
    return _resize_rows(narrowed, old[:1], new[:1])


def _resize_rows(image: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Each of the `new` rows is a weighted sum of T of the `old` ones."""
    scale = old / new
    reach = scale.clamp(min=1)
    centres = (_count(new)[:, None] + 0.5) * scale  # (new, 1)
    rows = (centres - reach + 0.5).floor().clamp(min=0) + _count(-(-2 * reach).floor())  # (new, T)
    weights = (1 - (rows - centres + 0.5).abs() / reach).clamp(min=0) * (rows < old).double()
    weights = (weights / weights.sum(1, keepdim=True) * _ONE + 0.5).int()
    taps = image.flatten(1)[torch.minimum(rows, old - 1).long()].int()  # (new, T, W * C)
    sums = weights[:, None] @ taps + _ONE // 2
    return (sums.double() / _ONE).to(torch.uint8).reshape(-1, image.shape[1], image.shape[2])


def _count(stop: Tensor) -> Tensor:
    return torch.arange(stop.long()[0]).double()  # type: ignore[call-overload]
