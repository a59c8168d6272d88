"""Detectron2's list of per-image dicts as a few padded tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..data.masks import BOX_MASK_SIDE
from ..devices import to_device
from ..errors import InputError

__all__ = ["CROWD", "PADDING", "Batch", "Canvases", "Layout", "Targets", "collate"]

PADDING = -1  # The class of an unused slot.
CROWD = -2  # The class of a region that is neither an object nor background.


class Targets(NamedTuple):
    boxes: Tensor  # (N, G, 4)
    classes: Tensor  # (N, G): a class index, PADDING or CROWD


class Batch(NamedTuple):
    """N pictures in the top left corners of a canvas, and their labels."""

    pixels: Tensor  # (N, 3, H, W), channels-last, not yet normalised
    sizes: Tensor  # (N, 2): each picture's width and height
    boxes: Tensor
    classes: Tensor
    # The next three are empty unless the model uses them.
    masks: Tensor  # (N, G, M, M): each object's, within its box
    keypoints: Tensor  # (N, G, J, 3): x, y and visibility
    proposals: Tensor  # (N, P, 4): a Fast R-CNN's, best first, padded with empty boxes

    @property
    def targets(self) -> Targets:
        return Targets(self.boxes, self.classes)

    def mask(self, shape: Sequence[int], stride: int) -> Tensor:
        """(N, H, W): which cells of a map of this shape and stride start inside their picture."""
        x = torch.arange(0, shape[-1] * stride, stride, device=self.sizes.device)
        y = torch.arange(0, shape[-2] * stride, stride, device=self.sizes.device)
        return (y < self.sizes[:, 1:])[:, :, None] & (x < self.sizes[:, :1])[:, None, :]


class Canvases:
    """A few padded shapes that hold any picture resized to `short` and at most `long` pixels."""

    def __init__(self, short: int, long: int) -> None:
        # The commonest shapes of photographs fit tightly, and the last canvas takes the rest.
        lengths = {min(short * ratio, long) for ratio in (1, 4 / 3, 3 / 2)} | {long}
        wide = [(_round_up(min(short, long), 32), _round_up(round(n), 32)) for n in sorted(lengths)]
        self.shapes = list(dict.fromkeys(s for shape in wide for s in (shape, shape[::-1])))

    @classmethod
    def from_config(cls, cfg: CfgNode, training: bool) -> "Canvases":
        if training:
            sizes = cfg.INPUT.MIN_SIZE_TRAIN
            return cls(sizes if isinstance(sizes, int) else max(sizes), cfg.INPUT.MAX_SIZE_TRAIN)
        return cls(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    def fit(self, height: int, width: int) -> tuple[int, int]:
        for shape in self.shapes:
            if height <= shape[0] and width <= shape[1] <= 4 * height * width / shape[0]:
                return shape
        return _round_up(height, 128), _round_up(width, 128)  # From a user's own resizing.


class Layout(NamedTuple):
    """What a model needs of a batch."""

    num_classes: int
    divisibility: int = 0
    canvases: Canvases | None = None  # Without them, padding is to the batch's largest.
    masks: bool = False
    keypoints: int = 0
    proposals: bool = False


def collate(inputs: Sequence[dict], device: torch.device, layout: Layout) -> Batch:
    """Pad Detectron2's "image", "instances" and "proposals".

    A dict may also have "crowd_boxes", and "box_masks" in place of the instances' masks.
    """
    images = [item["image"] for item in inputs]
    labels = [_labels(item, layout) for item in inputs]
    proposals = [_proposals(item) if layout.proposals else torch.zeros(0, 4) for item in inputs]
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    slots = max(1, *(len(own[0]) for own in labels))
    regions = max(int(layout.proposals), *map(len, proposals))
    if layout.canvases is not None:
        height, width = layout.canvases.fit(height, width)
        slots = next(4**power for power in range(2, 16) if 4**power >= slots)
        regions = _round_up(regions, 500)

    shape = len(images), *(_round_up(side, layout.divisibility) for side in (height, width)), 3
    dtype = torch.uint8 if all(image.dtype == torch.uint8 for image in images) else torch.float32
    pixels = torch.zeros(shape, dtype=dtype, device=device).permute(0, 3, 1, 2)
    for canvas, image in zip(pixels, images, strict=True):
        canvas[:, : image.shape[1], : image.shape[2]] = to_device(image, device)
    sizes = torch.tensor([image.shape[:0:-1] for image in images], dtype=torch.float32)
    fields = zip(zip(*labels, strict=True), (0, PADDING, 0, 0), strict=True)
    padded = [_stack(rows, slots, fill) for rows, fill in fields]
    return Batch(
        pixels, *(to_device(x, device) for x in (sizes, *padded, _stack(proposals, regions)))
    )


def _stack(rows: Sequence[Tensor], length: int, fill: int = 0) -> Tensor:
    stacked = rows[0].new_full((len(rows), length, *rows[0].shape[1:]), fill)
    for slots, row in zip(stacked, rows, strict=True):
        slots[: len(row)] = row
    return stacked


def _proposals(item: dict) -> Tensor:
    if "proposals" not in item:
        raise InputError("This model has no RPN, so each picture needs precomputed proposals.")
    return item["proposals"].proposal_boxes.tensor


def _labels(item: dict, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One picture's boxes, classes, masks and keypoints."""
    fields = item["instances"].get_fields() if "instances" in item else {}
    boxes = fields["gt_boxes"].tensor if fields else torch.zeros(0, 4)
    classes = fields["gt_classes"].long() if fields else torch.zeros(0, dtype=torch.int64)
    # Detectron2 would train one class too many as background. Labels on a GPU are not waited for.
    for index in classes.tolist() if classes.is_cpu else ():
        if not 0 <= index < layout.num_classes:
            raise InputError(
                f"{item.get('file_name', 'A picture')} has a box of class {index}, "
                f"but the model's classes are 0 to {layout.num_classes - 1}."
            )

    side = BOX_MASK_SIDE if layout.masks else 0
    masks = boxes.new_ones(len(boxes), side, side, dtype=torch.bool)
    if layout.masks and "box_masks" in item:
        masks = item["box_masks"]
    elif layout.masks and "gt_masks" in fields and len(boxes):
        masks = fields["gt_masks"].crop_and_resize(boxes, side)
    keypoints = boxes.new_zeros(len(boxes), layout.keypoints, 3)
    if layout.keypoints and "gt_keypoints" in fields and len(boxes):
        keypoints = fields["gt_keypoints"].tensor

    if "crowd_boxes" in item:
        boxes = torch.cat([boxes, item["crowd_boxes"]])
        classes = torch.cat([classes, classes.new_full((len(item["crowd_boxes"]),), CROWD)])
    return boxes, classes, masks, keypoints


def _round_up(value: int, multiple: int) -> int:
    return value + -value % max(multiple, 1)
