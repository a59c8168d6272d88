"""Detections drawn on pictures, and sheets of such pictures."""

import colorsys
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageColor, ImageDraw

from .lettering import letter

__all__ = ["class_colour", "contact_sheet", "draw", "draw_shapes"]

Colour = tuple[int, ...]
Box = tuple[int, int, int, int]

_PALETTE = (
    *("#e6194b", "#3cb44b", "#4363d8", "#ffe119", "#f032e6", "#42d4f4", "#f58231", "#911eb4"),
    *("#bfef45", "#469990", "#fabed4", "#9a6324", "#dcbeff", "#800000", "#aaffc3", "#000075"),
)
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of this size never bring two hues close together early.


def class_colour(index: int) -> Colour:
    """The RGB colour of a class, which depends on nothing but its index."""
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
    dashed: ArrayLike | None = None,
    min_side: int = 0,
) -> Image.Image:
    """A copy of (H, W, 3) RGB `pixels` with M boxes, whose lines and text scale with the picture.

    Args:
        boxes: (M, 4) as x0, y0, x1, y1.
        labels: (M,) indices into `class_names`.
        scores: (M,) from 0 to 1.
        dashed: (M,) true for the boxes to draw as missed.
        min_side: a picture whose shorter side is less than this is enlarged to it.
    """
    picture = Image.fromarray(pixels)
    zoom = max(min_side / min(picture.size), 1)
    if zoom > 1:
        size = round(picture.width * zoom), round(picture.height * zoom)
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    corners = np.asarray(boxes, float).reshape(-1, 2, 2) * zoom
    corners = np.sort(corners, axis=1).clip(0, np.subtract(picture.size, 1))
    rectangles = corners.round().astype(int).reshape(-1, 4).tolist()
    classes = np.asarray(labels, int).tolist()
    missed = np.zeros(len(classes), bool) if dashed is None else np.asarray(dashed, bool)
    texts = [class_names[index] for index in classes]
    order = list(range(len(classes)))
    if scores is not None:
        values = np.asarray(scores, float)
        texts = [f"{text} {score:.0%}" for text, score in zip(texts, values, strict=True)]
        order.sort(key=lambda i: values[i])  # The surest are drawn last, on top.
    texts = [f"lost: {class_names[classes[i]]}" if missed[i] else x for i, x in enumerate(texts)]

    side = (picture.width * picture.height) ** 0.5
    width, font_size = max(round(side / 240), 1), max(round(side / 38), 9)
    pen = ImageDraw.Draw(picture)
    for i in order:
        if missed[i]:
            _dashed_rectangle(pen, rectangles[i], class_colour(classes[i]), width)
        else:
            pen.rectangle(rectangles[i], outline=class_colour(classes[i]), width=width)
    for i in order:  # After all the lines, so that none crosses a name.
        _tag(picture, letter(texts[i], font_size), rectangles[i], classes[i], bool(missed[i]))
    return picture


def _dashed_rectangle(pen: ImageDraw.ImageDraw, box: Box, colour: Colour, width: int) -> None:
    x0, y0, x1, y1 = box
    dash, inset = 3 * width + 1, width - 1
    for x in range(x0, x1 + 1, 2 * dash):
        for y in y0, y1 - inset:
            pen.rectangle((x, y, min(x + dash - 1, x1), y + inset), fill=colour)
    for y in range(y0, y1 + 1, 2 * dash):
        for x in x0, x1 - inset:
            pen.rectangle((x, y, x + inset, min(y + dash - 1, y1)), fill=colour)


def _tag(picture: Image.Image, mask: Image.Image, box: Box, label: int, hollow: bool) -> None:
    """Put a name above its box, or inside it at the top of the picture."""
    x = max(min(box[0], picture.width - mask.width), 0)
    y = box[1] - mask.height if box[1] >= mask.height else box[1]
    colour = class_colour(label)
    is_dark = np.dot(colour, (0.299, 0.587, 0.114)) < 135
    area = x, y, x + mask.width - 1, y + mask.height - 1
    ImageDraw.Draw(picture).rectangle(area, fill="white" if hollow else colour, outline=colour)
    picture.paste("white" if is_dark and not hollow else "black", (x, y), mask)


def draw_shapes(
    pixels: np.ndarray,
    labels: np.ndarray,
    masks: np.ndarray | None = None,
    keypoints: np.ndarray | None = None,
) -> np.ndarray:
    """A copy of the picture with (M, H, W) masks tinted, and (M, J, 3) keypoints dotted."""
    pixels = pixels.copy()
    for row, mask in enumerate(() if masks is None else masks):
        pixels[mask] = 0.55 * pixels[mask] + 0.45 * np.array(class_colour(labels[row]))
    picture, radius = Image.fromarray(pixels), max(2, max(pixels.shape) // 250)
    pen = ImageDraw.Draw(picture)
    for row, points in enumerate(() if keypoints is None else keypoints):
        for x, y, _ in points[points[:, 2] > 0.05]:  # As in Detectron2's own drawings.
            pen.ellipse(
                [x - radius, y - radius, x + radius, y + radius], class_colour(labels[row]), "white"
            )
    return np.asarray(picture)


def contact_sheet(
    rows: Sequence[Sequence[Image.Image]],
    column_titles: Sequence[str] | None = None,
    row_titles: Sequence[str] | None = None,
) -> Image.Image:
    """Pictures in a grid, at their own sizes. Each title stands above its column or row."""
    columns = max([len(column_titles or ()), *map(len, rows)])
    widths = [max((r[c].width for r in rows if c < len(r)), default=1) for c in range(columns)]
    font_size = max(max(widths, default=0) // 22, 13)
    gap = font_size // 2
    heads = [letter(title, font_size) for title in column_titles or ()]
    for column, head in enumerate(heads):
        widths[column] = max(widths[column], head.width)
    lefts = list(accumulate((width + gap for width in widths), initial=gap))

    # Lines of pictures and of lettering, from the top down.
    lines: list[tuple[Sequence[Image.Image], bool]] = [(heads, True)]
    for index, row in enumerate(rows):
        if row_titles:
            lines.append(([letter(row_titles[index], font_size)], True))
        lines.append((row, False))
    placed, top = [], gap
    for items, is_text in lines:
        placed += [(item, left, top, is_text) for item, left in zip(items, lefts, strict=False)]
        top += max((item.height + (gap // 2 if is_text else gap) for item in items), default=0)

    right = max((left + item.width for item, left, _, _ in placed), default=0)
    sheet = Image.new("RGB", (right + gap, top), "white")
    for item, x, y, is_text in placed:
        sheet.paste("black" if is_text else item, (x, y), item if is_text else None)
    return sheet
