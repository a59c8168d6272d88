"""Detectron2's list of per-image dicts as a few padded tensors.

Shapes: N images, G slots for ground-truth boxes, K classes, M the side of a mask, J keypoints of an
object, P precomputed proposals.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.utils._pytree import tree_map

from ..data.masks import BOX_MASK_SIDE
from ..errors import InputError
from ..utils.devices import to_device

__all__ = ["CROWD", "PADDING", "Batch", "BatchSpec", "Canvases", "Targets", "collate", "input_size"]

PADDING = -1  # The class of an unused slot.
CROWD = -2  # The class of a region that is neither an object nor background.


class Targets(NamedTuple):
    """The boxes that anchors and regions are matched to."""

    boxes: Tensor  # (N, G, 4)
    classes: Tensor  # (N, G): a class index, PADDING or CROWD


class Batch(NamedTuple):
    """N images, each in the top left corner of a canvas, and their ground truth.

    Attributes:
        pixels: (N, 3, H, W), channels-last and not yet normalised. If `trunk_features` stand in for
            them, they have no channels.
        sizes: (N, 2), each image's width and height.
        boxes: (N, G, 4) as x0, y0, x1, y1.
        classes: (N, G), each a class index, PADDING or CROWD.
        masks: (N, G, M, M), each object's mask within its box. Empty if the model has no masks.
        keypoints: (N, G, J, 3) as x, y and visibility. Empty if the model has no keypoints.
        proposals: (N, P, 4), best first and padded with empty boxes. Empty if the model has an RPN.
        identities: (N,), the first 60 bits of the hash of each image's content, or -1 if unknown.
        complete: (N, K), True for the classes of which every object in the image is annotated.
        trunk_features: the output of the backbone's trunk, if it is already known.
    """

    pixels: Tensor
    sizes: Tensor
    boxes: Tensor
    classes: Tensor
    masks: Tensor
    keypoints: Tensor
    proposals: Tensor
    identities: Tensor
    complete: Tensor
    trunk_features: dict[str, Tensor]

    @property
    def targets(self) -> Targets:
        """The ground-truth boxes and their classes."""
        return Targets(self.boxes, self.classes)

    def select(self, images: slice) -> "Batch":
        """Return the batch of some of the images, on the same canvas."""
        return tree_map(lambda x: x[images], self)

    def mask(self, shape: Sequence[int], stride: int) -> Tensor:
        """Return (N, H, W) flags: which cells of a feature map start inside their image."""
        x = torch.arange(0, shape[-1] * stride, stride, device=self.sizes.device)
        y = torch.arange(0, shape[-2] * stride, stride, device=self.sizes.device)
        return (y < self.sizes[:, 1:])[:, :, None] & (x < self.sizes[:, :1])[:, None, :]


class Canvases:
    """A few padded shapes, one of which holds any resized image.

    Args:
        short: the length that an image's shorter side is resized to, at most.
        long: the limit on its longer side.
    """

    def __init__(self, short: int, long: int) -> None:
        # The commonest shapes of photographs fit tightly, and the last canvas takes the rest.
        lengths = {min(short * ratio, long) for ratio in (1, 4 / 3, 3 / 2)} | {long}
        wide = [(_round_up(min(short, long), 32), _round_up(round(n), 32)) for n in sorted(lengths)]
        self.shapes = list(dict.fromkeys(s for shape in wide for s in (shape, shape[::-1])))

    @classmethod
    def from_config(cls, cfg: CfgNode, training: bool) -> "Canvases":
        """Return the canvases for the INPUT sizes of training or of testing."""
        if training:
            sizes = cfg.INPUT.MIN_SIZE_TRAIN
            return cls(sizes if isinstance(sizes, int) else max(sizes), cfg.INPUT.MAX_SIZE_TRAIN)
        return cls(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    def fit(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of the smallest canvas that suits an image of this size."""
        for shape in self.shapes:
            if height <= shape[0] and width <= shape[1] <= 4 * height * width / shape[0]:
                return shape
        return _round_up(height, 128), _round_up(width, 128)  # From a user's own resizing.


class BatchSpec(NamedTuple):
    """What a model needs of a batch."""

    num_classes: int
    num_old_classes: int = 0  # By default, only the classes after these are completely annotated.
    divisibility: int = 0  # The canvas's sides are multiples of this.
    canvases: Canvases | None = None  # Without them, padding is to the batch's largest image.
    masks: bool = False
    keypoints: int = 0  # Of each object.
    proposals: bool = False
    trunk_strides: Mapping[str, int] = {}


def input_size(item: dict) -> tuple[int, int]:
    """Return the height and width that the model sees of an input dict's image."""
    return tuple(item["image"].shape[1:]) if "image" in item else item["image_size"]


def collate(inputs: Sequence[dict], device: torch.device, spec: BatchSpec) -> Batch:
    """Pad a model's input dicts into a batch on `device`.

    Args:
        inputs: one dict for each image, with Detectron2's "image", "instances" and "proposals".
            These further keys are optional:

            - "crowd_boxes": (G, 4) regions to ignore.
            - "box_masks": (G, M, M) masks within their boxes, in place of the instances' masks.
            - "identity": the hash of the image's content, in hexadecimal.
            - "complete_classes": the indices of the classes that are completely annotated.
            - "trunk_features" and "image_size", in place of "image": the (C, H, W) outputs of the
              backbone's trunk by name, and the height and width of the image that gave them.
        device: where the model is.
        spec: what the model needs.
    """
    sizes = [input_size(item) for item in inputs]
    labels = [_ground_truth(item, spec) for item in inputs]
    proposals = [_proposals(item) if spec.proposals else torch.zeros(0, 4) for item in inputs]
    height, width = map(max, zip(*sizes, strict=True))
    slots = max(1, *(len(own[0]) for own in labels))
    regions = max(int(spec.proposals), *map(len, proposals))
    if spec.canvases is not None:
        height, width = spec.canvases.fit(height, width)
        slots = next(4**power for power in range(2, 16) if 4**power >= slots)
        regions = _round_up(regions, 500)
    height, width = (_round_up(side, spec.divisibility) for side in (height, width))

    trunk_features = {}
    if all("trunk_features" in item for item in inputs):
        pixels = torch.zeros(len(inputs), 0, height, width, device=device)
        for name, stride in spec.trunk_strides.items():
            maps = [item["trunk_features"][name] for item in inputs]
            trunk_features[name] = _paste(maps, -(-height // stride), -(-width // stride), device)
    else:
        pixels = _paste([item["image"] for item in inputs], height, width, device)

    complete = torch.zeros(len(inputs), spec.num_classes, dtype=torch.bool)
    for row, item in zip(complete, inputs, strict=True):
        row[item.get("complete_classes", slice(spec.num_old_classes, None))] = True
    columns = zip(zip(*labels, strict=True), (0, PADDING, 0, 0), strict=True)
    fields: list[Any] = [
        torch.tensor([size[::-1] for size in sizes], dtype=torch.float32),
        *(_stack(rows, slots, fill) for rows, fill in columns),
        _stack(proposals, regions),
        torch.tensor([int(item.get("identity", "-1")[:15], 16) for item in inputs]),
        complete,
    ]
    return Batch._make([pixels, *(to_device(x, device) for x in fields), trunk_features])


def _paste(maps: Sequence[Tensor], height: int, width: int, device: torch.device) -> Tensor:
    """Put (C, H, W) maps in the top left corners of a channels-last batch of zeros."""
    types = {x.dtype for x in maps}
    dtype = types.pop() if types in ({torch.uint8}, {torch.bfloat16}) else torch.float32
    shape = len(maps), height, width, len(maps[0])
    batch = torch.zeros(shape, dtype=dtype, device=device).permute(0, 3, 1, 2)
    for canvas, x in zip(batch, maps, strict=True):
        canvas[:, : x.shape[1], : x.shape[2]] = to_device(x, device)
    return batch


def _stack(rows: Sequence[Tensor], length: int, fill: int = 0) -> Tensor:
    stacked = rows[0].new_full((len(rows), length, *rows[0].shape[1:]), fill)
    for slots, row in zip(stacked, rows, strict=True):
        slots[: len(row)] = row
    return stacked


def _proposals(item: dict) -> Tensor:
    if "proposals" not in item:
        raise InputError("This model has no RPN, so each image needs precomputed proposals.")
    return item["proposals"].proposal_boxes.tensor


def _ground_truth(item: dict, spec: BatchSpec) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return one image's boxes, classes, masks and keypoints."""
    fields = item["instances"].get_fields() if "instances" in item else {}
    boxes = fields["gt_boxes"].tensor if fields else torch.zeros(0, 4)
    classes = fields["gt_classes"].long() if fields else torch.zeros(0, dtype=torch.int64)
    # Detectron2 would train one class too many as background. Labels on a GPU are not waited for.
    for index in classes.tolist() if classes.is_cpu else ():
        if not 0 <= index < spec.num_classes:
            raise InputError(
                f"{item.get('file_name', 'An image')} has a box of class {index}, "
                f"but the model's classes are 0 to {spec.num_classes - 1}."
            )

    side = BOX_MASK_SIDE if spec.masks else 0
    masks = boxes.new_ones(len(boxes), side, side, dtype=torch.bool)
    if spec.masks and "box_masks" in item:
        masks = item["box_masks"]
    elif spec.masks and "gt_masks" in fields and len(boxes):
        masks = fields["gt_masks"].crop_and_resize(boxes, side)
    keypoints = boxes.new_zeros(len(boxes), spec.keypoints, 3)
    if spec.keypoints and "gt_keypoints" in fields and len(boxes):
        keypoints = fields["gt_keypoints"].tensor

    if "crowd_boxes" in item:
        boxes = torch.cat([boxes, item["crowd_boxes"]])
        classes = torch.cat([classes, classes.new_full((len(item["crowd_boxes"]),), CROWD)])
    return boxes, classes, masks, keypoints


def _round_up(value: int, multiple: int) -> int:
    return value + -value % max(multiple, 1)
