"""Pasting labelled objects, with some of their surroundings, into the other images of a batch.

The surroundings keep a piece's edges from giving away the object's box.
"""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..data.images import resize
from ..modeling.boxes import area, intersection

__all__ = ["paste_objects"]

_MARGIN = 0.1, 0.4  # The surroundings on each side, as a share of the object's side.
_SCALE = 0.5, 1.2
_SMALLEST, _LARGEST = 4, 0.7  # A piece's sides: in pixels, and as a share of the image's.
_PLACES = 8  # The positions that are tried.
_HIDDEN = 0.25  # The most of a labelled object that a piece may cover.
_TRACE, _WHOLE = 0.15, 0.75  # An object with a share between these in the piece is ignored.


def paste_objects(inputs: list[dict], share: float, random: np.random.Generator) -> list[dict]:
    """Return a batch of `TrainLoader`'s dicts, in which about `share` of the images have a piece.

    Images with masks, keypoints or fixed proposals neither give nor get one.
    """
    sources = [item for item in inputs if len(item["instances"]) and _has_only_boxes(item)]
    result = []
    for item in inputs:
        if sources and _has_only_boxes(item) and random.random() < share:
            item = _paste(item, sources[random.integers(len(sources))], random)
        result.append(item)
    return result


def _has_only_boxes(item: dict) -> bool:
    return not ({"box_masks", "proposals"} & item.keys() or item["instances"].has("gt_keypoints"))


def _paste(item: dict, source: dict, random: np.random.Generator) -> dict:
    if item.get("complete_classes") != source.get("complete_classes"):
        return item  # What is unlabelled would mean one thing in the piece and another around it.
    piece = _choose_piece(source, random)
    if (place := _choose_place(item, piece[2:] - piece[:2], random)) is None:
        return item
    (x0, y0, x1, y1), (left, top, right, bottom) = piece.tolist(), place.tolist()
    image, pixels = item["image"].clone(), source["image"][:, y0:y1, x0:x1]
    image[:, top:bottom, left:right] = resize(pixels, (bottom - top, right - left))

    own, theirs = item["instances"], source["instances"]
    boxes, inside = _moved(torch.cat([theirs.gt_boxes.tensor, source["crowd_boxes"]]), piece, place)
    is_whole = (inside >= _WHOLE) & (torch.arange(len(boxes)) < len(theirs))
    instances = Instances(
        own.image_size,
        gt_boxes=Boxes(torch.cat([own.gt_boxes.tensor, boxes[is_whole]])),
        gt_classes=torch.cat([own.gt_classes, theirs.gt_classes[is_whole[: len(theirs)]]]),
    )
    crowds = torch.cat([item["crowd_boxes"], boxes[~is_whole & (inside > _TRACE)]])
    # Without an identity, the new image stays out of the feature cache.
    item = {key: x for key, x in item.items() if key not in ("identity", "mirrored")}
    return item | {"image": image, "instances": instances, "crowd_boxes": crowds}


def _choose_piece(source: dict, random: np.random.Generator) -> np.ndarray:
    """Return the box, in whole pixels, of one of an image's objects and its surroundings."""
    box = random.choice(source["instances"].gt_boxes.tensor.numpy())
    margins = random.uniform(*_MARGIN, 4) * np.tile(box[2:] - box[:2], 2) * [-1, -1, 1, 1]
    return (box + margins).round().clip(0, np.tile(_extent(source), 2)).astype(int)


def _choose_place(item: dict, sides: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
    """Return a box for a piece of this width and height that hides little, if one is found."""
    extent = _extent(item)
    size = (sides * min(random.uniform(*_SCALE), *(_LARGEST * extent / sides.clip(1)))).astype(int)
    if size.min() < _SMALLEST:
        return None
    corners = random.integers(0, extent - size + 1, (_PLACES, 2))
    places, present = np.hstack([corners, corners + size]), item["instances"].gt_boxes.tensor
    hidden = intersection(torch.from_numpy(places).float(), present) / area(present)
    return next(iter(places[(hidden <= _HIDDEN).all(1).numpy()]), None)


def _moved(boxes: Tensor, piece: np.ndarray, place: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return (M, 4) boxes as they are cut off in the pasted piece, and the share of each there."""
    (start, end), (low, high) = (torch.tensor(x).view(2, 2).repeat(1, 2) for x in (piece, place))
    moved = (boxes - start) * (high - low) / (end - start) + low
    clipped = moved.clamp(low, high)
    return clipped, area(clipped) / area(moved)


def _extent(item: dict) -> np.ndarray:
    return np.array(item["image"].shape[:0:-1])
