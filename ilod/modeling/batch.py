"""Detectron2's list of per-image dicts as a few padded tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..devices import to_device
from ..errors import InputError

__all__ = ["CROWD", "PADDING", "Batch", "Canvases", "Targets", "collate"]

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


def collate(
    inputs: Sequence[dict],
    device: torch.device,
    num_classes: int,
    divisibility: int,
    canvases: Canvases | None = None,
) -> Batch:
    """Pad to the batch's largest picture and box count or, given `canvases`, to one of few sizes.

    Beside Detectron2's "image" and "instances", a dict may have "crowd_boxes", an (M, 4) tensor.
    """
    images = [item["image"] for item in inputs]
    labels = [_labels(item, num_classes) for item in inputs]
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    slots = max(1, *(len(classes) for _, classes in labels))
    if canvases is not None:
        height, width = canvases.fit(height, width)
        slots = next(4**power for power in range(2, 16) if 4**power >= slots)

    shape = len(images), _round_up(height, divisibility), _round_up(width, divisibility), 3
    dtype = torch.uint8 if all(image.dtype == torch.uint8 for image in images) else torch.float32
    pixels = torch.zeros(shape, dtype=dtype, device=device).permute(0, 3, 1, 2)
    boxes = labels[0][0].new_zeros(len(images), slots, 4)
    classes = labels[0][1].new_full((len(images), slots), PADDING)
    for row, (image, (own_boxes, own_classes)) in enumerate(zip(images, labels, strict=True)):
        pixels[row, :, : image.shape[1], : image.shape[2]] = to_device(image, device)
        boxes[row, : len(own_classes)] = own_boxes
        classes[row, : len(own_classes)] = own_classes
    sizes = torch.tensor([(image.shape[2], image.shape[1]) for image in images], dtype=boxes.dtype)
    return Batch(pixels, *(to_device(x, device) for x in (sizes, boxes, classes)))


def _labels(item: dict, num_classes: int) -> tuple[Tensor, Tensor]:
    if "instances" not in item:
        return torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64)
    boxes, classes = item["instances"].gt_boxes.tensor, item["instances"].gt_classes.long()
    # Detectron2 would train one class too many as background. Labels on a GPU are not waited for.
    for index in classes.tolist() if classes.is_cpu else ():
        if not 0 <= index < num_classes:
            raise InputError(
                f"{item.get('file_name', 'A picture')} has a box of class {index}, "
                f"but the model's classes are 0 to {num_classes - 1}."
            )
    if "crowd_boxes" in item:
        boxes = torch.cat([boxes, item["crowd_boxes"]])
        classes = torch.cat([classes, classes.new_full((len(item["crowd_boxes"]),), CROWD)])
    return boxes, classes


def _round_up(value: int, multiple: int) -> int:
    return value + -value % max(multiple, 1)
