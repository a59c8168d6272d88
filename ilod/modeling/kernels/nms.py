"""Greedy non-maximum suppression of a batch, with results of a fixed size.

Both forms take (N, M, 4) boxes from best to worst, the (N, M) group of each box, an IoU threshold
and a count. Only boxes of one group suppress each other, and the boxes of group -1, which are
padding, come last. They return (N, count) indices of the first survivors, padded with -1.
"""

import torch
import torchvision
from torch import Tensor

from ...utils.devices import on_device

__all__ = ["fast_nms", "plain_nms"]


def plain_nms(boxes: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    """Run torchvision's NMS on each image, and on no more of its boxes than are needed."""
    kept = groups.new_full((len(boxes), count), -1)
    for image, real in enumerate((groups >= 0).sum(1).tolist()):
        # A box's fate depends on better boxes only, so a prefix with enough survivors is exact.
        length = min(2 * count, real)
        while True:
            found = _survivors(boxes[image, :length], groups[image, :length], threshold)[:count]
            if len(found) == count or length == real:
                break
            length = min(int(1.5 * length * count / len(found)), real)
        kept[image, : len(found)] = found
    return kept


def _survivors(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    scores = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    return torchvision.ops.batched_nms(boxes, scores, groups, threshold)


def fast_nms(boxes: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    """Run a Triton kernel that never waits for the host or, on a CPU, `plain_nms`."""
    with on_device(boxes.device):
        return _nms(boxes, groups, threshold, count)


@torch.library.custom_op("ilod::nms", mutates_args=(), device_types="cpu")
def _nms(boxes: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    return plain_nms(boxes, groups, threshold, count)


@_nms.register_kernel("cuda")
def _(boxes: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    from . import nms_triton

    return nms_triton.nms(boxes, groups, threshold, count)
