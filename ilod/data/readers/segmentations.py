"""Checking masks and keypoints. Each function raises a `ValueError` for an unusable value."""

import math
from typing import Any

from pycocotools import mask as rle_tools

__all__ = ["NO_MASK", "extent", "keypoints", "segmentation"]

NO_MASK: tuple[Any, ...] = None, [], [[]], {}


def segmentation(value: Any, width: int, height: int) -> list | dict:
    """Bring a COCO segmentation into Detectron2's standard form.

    Args:
        value: one polygon, a list of polygons, or an RLE.
        width: of its image.
        height: of its image.

    Returns:
        The polygons that enclose an area, or a compressed RLE whose counts are a string.
    """
    if isinstance(value, dict):
        return _rle(value, width, height)
    if not isinstance(value, list):
        raise ValueError("it is neither a list of polygons nor an RLE")
    polygons = [value] if _are_numbers(value) else value  # Some tools leave the outer list off.
    if usable := list(filter(_is_polygon, polygons)):
        return usable
    raise ValueError("it has no polygon that encloses anything")


def extent(value: Any) -> tuple[float, ...]:
    """Return the XYXY box around a mask in any form that `segmentation` takes."""
    size = value.get("size") if isinstance(value, dict) else None
    height, width = size if _are_numbers(size) else (0, 0)  # type: ignore[misc]
    if isinstance(mask := segmentation(value, int(width), int(height)), dict):
        x, y, w, h = rle_tools.toBbox(mask).tolist()
        return x, y, x + w, y + h
    xs, ys = ([value for polygon in mask for value in polygon[i::2]] for i in (0, 1))
    return float(min(xs)), float(min(ys)), float(max(xs)), float(max(ys))


def keypoints(value: Any) -> list[float]:
    """Return a checked list of x, y and visibility (0 unlabelled, 1 hidden, 2 visible) in turn."""
    if not _are_numbers(value) or len(value) % 3 or not set(value[2::3]) <= {0, 1, 2}:
        raise ValueError("they are not x, y and a visibility of 0, 1 or 2 in turn")
    return value


def _are_numbers(values: Any) -> bool:
    return (
        isinstance(values, list)
        and set(map(type, values)) <= {int, float}
        and all(map(math.isfinite, values))
    )


def _is_polygon(points: Any) -> bool:
    if not _are_numbers(points) or len(points) < 6 or len(points) % 2:
        return False
    x, y = points[:2]
    return any(  # Some corner is off the line through the others.
        (points[i] - x) * (points[i + 3] - y) != (points[i + 2] - x) * (points[i + 1] - y)
        for i in range(2, len(points) - 2, 2)
    )


def _rle(rle: dict[str, Any], width: int, height: int) -> dict[str, Any]:
    size, counts = [height, width], rle.get("counts")
    if rle.get("size") != size:
        raise ValueError(f"its size is {rle.get('size')}, and the image's {size}")
    if isinstance(counts, list) and all(type(run) is int and run >= 0 for run in counts):
        if sum(counts) != width * height:
            raise ValueError("its runs do not add up to the image")
        counts = rle_tools.frPyObjects(rle, height, width)["counts"].decode()
    if not (isinstance(counts, str) and counts.isascii()):
        raise ValueError("its counts are neither runs nor a compressed string")
    rle = {"size": size, "counts": counts}
    if not 0 < rle_tools.area(rle) <= width * height:
        raise ValueError("it is empty or damaged")
    return rle
