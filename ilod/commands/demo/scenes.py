"""A small dataset of geometric figures on mottled backgrounds, in VOC's layout."""

import colorsys
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ...utils.ownership import write_once

__all__ = ["CLASSES", "draw_scenes"]


def _ring(count: int, *radii: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, count * len(radii), endpoint=False)
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * np.tile(radii, count)[:, None]


_ARM = [(0.3, 0.3), (0.3, 1), (-0.3, 1)]
_OUTLINES = {
    "circle": _ring(40, 0.9),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 0.8,
    "triangle": _ring(3, 1.1),
    "star": _ring(5, 1.1, 0.45),
    "cross": np.array(
        [(z.real, z.imag) for turn in range(4) for z in (complex(*p) * 1j**turn for p in _ARM)]
    ),
}
CLASSES = tuple(_OUTLINES)
_COLUMNS, _ROWS, _CELL = 3, 2, 64  # Each object has a cell to itself, so that none is hidden.
_SMOOTH = 3  # Scenes are drawn this many times too large and then shrunk, for smooth edges.


def draw_scenes(root: Path, splits: Mapping[str, int], seed: int = 0) -> None:
    """Write a dataset under `root`, with the given number of random scenes in each split."""
    random = np.random.default_rng(seed)
    for split, count in splits.items():
        names = [f"{split}_{number:04d}" for number in range(count)]
        for name in names:
            (image, objects), encoded = _scene(random), io.BytesIO()
            image.save(encoded, "JPEG", quality=92)
            write_once(root / "JPEGImages" / f"{name}.jpg", encoded.getvalue())
            annotation = _annotation(image.size, objects)
            write_once(root / "Annotations" / f"{name}.xml", annotation.encode())
        write_once(root / "ImageSets/Main" / f"{split}.txt", ("\n".join(names) + "\n").encode())


def _scene(random: np.random.Generator) -> tuple[Image.Image, list[tuple[str, np.ndarray]]]:
    size = _COLUMNS * _CELL * _SMOOTH, _ROWS * _CELL * _SMOOTH
    mottle = random.integers(-22, 22, (5, 7, 3)) + random.integers(175, 225)
    image = Image.fromarray(mottle.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pen, objects = ImageDraw.Draw(image), []
    for cell in random.choice(_COLUMNS * _ROWS, random.integers(3, 6), replace=False):
        name, radius, angle = random.choice(CLASSES), random.uniform(15, 25), random.normal(0, 0.2)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        shift = random.uniform(-1, 1, 2) * (_CELL / 2 - 1.2 * radius)
        centre = (np.array(divmod(cell, _ROWS)) + 0.5) * _CELL + shift
        points = _OUTLINES[name] @ turn * radius + centre
        colour = colorsys.hsv_to_rgb(random.random(), *random.uniform(0.45, 0.8, 2))
        pen.polygon((points * _SMOOTH).flatten().tolist(), tuple(int(255 * x) for x in colour))
        objects.append((name, np.concatenate([points.min(0), points.max(0)]).round().astype(int)))
    return image.reduce(_SMOOTH), objects


def _annotation(size: tuple[int, int], objects: list[tuple[str, np.ndarray]]) -> str:
    boxes = "".join(
        f"<object><name>{name}</name><pose>Unspecified</pose><truncated>0</truncated>"
        f"<difficult>0</difficult><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, (x0, y0, x1, y1) in objects
    )
    extent = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{extent}\n{boxes}</annotation>\n"
