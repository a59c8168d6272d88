"""Converting an annotation's `segmentation`, which is COCO polygons or an RLE, to other forms."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import BitMasks
from detectron2.structures.masks import rasterize_polygons_within_box
from pycocotools import mask as run_lengths
from torch import Tensor

__all__ = ["BOX_MASK_SIDE", "box_mask", "encode_mask", "mask_iou", "to_run_lengths"]

BOX_MASK_SIDE = 56  # Twice what the usual mask head predicts.


def to_run_lengths(segmentation: Any, height: int, width: int) -> dict:
    """Return polygons or any RLE as pycocotools' compressed RLE, for an image of this size."""
    if not isinstance(segmentation, dict):
        return run_lengths.merge(run_lengths.frPyObjects(segmentation, height, width))
    if isinstance(segmentation["counts"], list):
        return run_lengths.frPyObjects(segmentation, *segmentation["size"])
    return segmentation


def encode_mask(mask: np.ndarray) -> dict:
    """Return the compressed RLE of an (H, W) mask, in a form that JSON can hold."""
    encoded = run_lengths.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def mask_iou(first: dict | None, second: dict | None) -> float:
    """Return the IoU of two compressed RLEs, or 0 if either is missing."""
    return float(run_lengths.iou([first], [second], [0])[0, 0]) if first and second else 0.0


def box_mask(annotation: dict, box: np.ndarray) -> Tensor:
    """Crop an object's mask to its box.

    Args:
        annotation: the object. If it has no segmentation, its mask fills the box.
        box: (4,) XYXY, in the pixels of the original image.

    Returns:
        (BOX_MASK_SIDE, BOX_MASK_SIDE) booleans.
    """
    segmentation = annotation.get("segmentation")
    if not segmentation:
        return torch.ones(BOX_MASK_SIDE, BOX_MASK_SIDE, dtype=torch.bool)
    if not isinstance(segmentation, dict):
        polygons = [np.asarray(polygon, dtype=np.float64) for polygon in segmentation]
        return rasterize_polygons_within_box(polygons, box, BOX_MASK_SIDE)
    pixels = run_lengths.decode(to_run_lengths(segmentation, *segmentation["size"]))
    masks = BitMasks(torch.from_numpy(np.ascontiguousarray(pixels))[None])
    return masks.crop_and_resize(torch.from_numpy(box).float()[None], BOX_MASK_SIDE)[0]
