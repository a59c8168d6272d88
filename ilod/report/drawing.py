"""Detections drawn on images, and sheets of such images.

Masks and keypoints are torchvision's work. Boxes are not: its `draw_bounding_boxes` and
Detectron2's Visualizer write in one font, in which many scripts' class names would be unreadable.
"""

import colorsys
from collections.abc import Sequence
from itertools import accumulate, zip_longest

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import ArrayLike
from PIL import Image, ImageColor, ImageDraw, ImageOps
from torchvision.utils import draw_keypoints, draw_segmentation_masks

from .lettering import letter

__all__ = ["class_colour", "contact_sheet", "draw", "draw_instances"]

Colour = tuple[int, ...]
Box = tuple[int, int, int, int]

_PALETTE = (
    *("#e6194b", "#3cb44b", "#4363d8", "#ffe119", "#f032e6", "#42d4f4", "#f58231", "#911eb4"),
    *("#bfef45", "#469990", "#fabed4", "#9a6324", "#dcbeff", "#800000", "#aaffc3", "#000075"),
)
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this size never bring two hues close together early.


def class_colour(index: int) -> Colour:
    """Return the RGB colour of a class, which depends on nothing but its index."""
    if index < len(_PALETTE):
        return ImageColor.getrgb(_PALETTE[index])
    rgb = colorsys.hls_to_rgb(index * _GOLDEN_RATIO % 1, (0.35, 0.5, 0.7)[index % 3], 0.85)
    return tuple(round(255 * value) for value in rgb)


def draw(
    pixels: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    scores: ArrayLike | None = None,
    *,
    class_names: Sequence[str],
    dashed: ArrayLike = False,
    min_side: int = 0,
) -> Image.Image:
    """Return a copy of an image with M named boxes, whose lines and text scale with the image.

    Args:
        pixels: (H, W, 3) uint8 RGB.
        boxes: (M, 4) as x0, y0, x1, y1.
        labels: (M,) indices into `class_names`.
        scores: (M,) from 0 to 1.
        class_names: the name of each class.
        dashed: (M,) true for the boxes to draw dashed, and to mark as lost.
        min_side: an image whose shorter side is less than this is enlarged to it.
    """
    image = Image.fromarray(pixels)
    zoom = max(min_side / min(image.size), 1)
    image = image.resize((round(image.width * zoom), round(image.height * zoom)))
    corners = np.sort(np.reshape(boxes, (-1, 2, 2)) * zoom, 1).clip(0, np.subtract(image.size, 1))
    rectangles = corners.round().astype(int).reshape(-1, 4).tolist()
    classes = np.asarray(labels, int).tolist()
    is_lost = np.broadcast_to(dashed, len(classes))
    # The most confident are drawn last, on top.
    order = range(len(classes)) if scores is None else np.argsort(scores, kind="stable")

    side = (image.width * image.height) ** 0.5
    width, font_size = max(round(side / 240), 1), max(round(side / 38), 9)
    pen = ImageDraw.Draw(image)
    for i in order:
        if is_lost[i]:
            _dashed_rectangle(pen, rectangles[i], class_colour(classes[i]), width)
        else:
            pen.rectangle(rectangles[i], outline=class_colour(classes[i]), width=width)
    texts = {}
    places: dict[int, Box] = {}
    for i in order[::-1]:  # The most confident get the first choice.
        name = class_names[classes[i]]
        score = "" if scores is None else f" {np.asarray(scores)[i]:.0%}"
        texts[i] = letter(f"lost: {name}" if is_lost[i] else name + score, font_size)
        places[i] = _place(texts[i].size, rectangles[i], image.size, rectangles, [*places.values()])
    for i in order:  # The names come after all the lines, so that no line crosses one.
        _tag(image, texts[i], places[i], classes[i], is_lost[i])
    return image


def _dashed_rectangle(pen: ImageDraw.ImageDraw, box: Box, colour: Colour, width: int) -> None:
    x0, y0, x1, y1 = box
    dash, inset = 3 * width + 1, width - 1
    for x in range(x0, x1 + 1, 2 * dash):
        for y in y0, y1 - inset:
            pen.rectangle((x, y, min(x + dash - 1, x1), y + inset), fill=colour)
    for y in range(y0, y1 + 1, 2 * dash):
        for x in x0, x1 - inset:
            pen.rectangle((x, y, x + inset, min(y + dash - 1, y1)), fill=colour)


def _place(
    size: tuple[int, int], box: Box, limits: tuple[int, int], boxes: list[Box], tags: list[Box]
) -> Box:
    """Find room for a name at an edge of its box, clear of other names and of small objects.

    Args:
        size: the name's width and height.
        box: the box that it names.
        limits: the image's width and height.
        boxes: all the boxes in the image.
        tags: the names that have been placed.
    """
    (width, height), (x0, y0, x1, y1) = size, box
    rows = y0 - height, y1 + 1, y0, y1 + 1 - height
    starts = [(x, y) for y in rows for x in (x0, x1 + 1 - width)]
    starts += [(x, y) for y in rows[2:] for x in (x1 + 1, x0 - width)]
    corners = np.array(starts).clip(0, np.subtract(limits, size).clip(0))
    places, others = np.hstack([corners, corners + size]), np.array([*boxes, *tags])
    sides = np.minimum(places[:, None, 2:], others[:, 2:]) - np.maximum(
        corners[:, None], others[:, :2]
    )
    covered = sides.clip(0).prod(2) / (others[:, 2:] - others[:, :2]).prod(1).clip(1)
    covered[:, len(boxes) :] *= 10  # A covered name is lost, but an object can still be made out.
    # The usual place, above the box, is given up only for a clearly better one.
    return tuple(places[(covered.sum(1) + 0.005 * np.arange(len(places))).argmin()].tolist())


def _tag(image: Image.Image, mask: Image.Image, place: Box, label: int, hollow: bool) -> None:
    """Write a name on its class's colour, or on white if it is `hollow`."""
    x, y = place[:2]
    colour = class_colour(label)
    is_dark = np.dot(colour, (0.299, 0.587, 0.114)) < 135
    area = x, y, x + mask.width - 1, y + mask.height - 1
    ImageDraw.Draw(image).rectangle(area, fill="white" if hollow else colour, outline=colour)
    image.paste("white" if is_dark and not hollow else "black", (x, y), mask)


def draw_instances(pixels: np.ndarray, instances: Instances, names: Sequence[str]) -> Image.Image:
    """Return a copy of an image with a model's boxes, masks and keypoints.

    Args:
        pixels: (H, W, 3) uint8 RGB.
        instances: the detections in that image, on the CPU.
        names: the name of each class.
    """
    image, classes = torch.tensor(pixels).permute(2, 0, 1), instances.pred_classes
    rows = {class_colour(index): classes == index for index in classes.unique().tolist()}
    if instances.has("pred_masks") and rows:
        masks = torch.stack([instances.pred_masks[own].any(0) for own in rows.values()])
        image = draw_segmentation_masks(image, masks, alpha=0.45, colors=list(rows))
    if instances.has("pred_keypoints"):
        radius = max(2, max(pixels.shape) // 250)
        for colour, own in rows.items():
            points, scores = instances.pred_keypoints[own].split([2, 1], dim=2)
            visible = scores > 0.05  # As in Detectron2's own drawings.
            image = draw_keypoints(image, points, colors=colour, radius=radius, visibility=visible)
    columns = (x.numpy() for x in (instances.pred_boxes.tensor, classes, instances.scores))
    return draw(image.permute(1, 2, 0).numpy(), *columns, class_names=names)


def contact_sheet(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str] = ()) -> Image.Image:
    """Lay out rows of images in a grid, at their own sizes, with a title above each column."""
    font_size = max(max((image.width for row in rows for image in row), default=0) // 22, 13)
    gap = font_size // 2
    headings = [ImageOps.invert(letter(title, font_size)) for title in titles]
    rows = [row for row in (headings, *rows) if row]
    widths = (max(image.width for image in column if image) for column in zip_longest(*rows))
    lefts = list(accumulate((width + gap for width in widths), initial=gap))
    tops = list(accumulate((max(x.height for x in row) + gap for row in rows), initial=gap))
    sheet = Image.new("RGB", (lefts[-1], tops[-1]), "white")
    for row, top in zip(rows, tops, strict=False):
        for image, left in zip(row, lefts, strict=False):
            sheet.paste(image, (left, top))
    return sheet
