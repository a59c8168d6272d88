"""Pictures as a viewer displays them."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ...errors import InputError
from ...utils.limits import MAX_PIXELS

__all__ = ["IMAGE_SUFFIXES", "image_size", "read_image", "verify_image"]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm"),
)

# Pillow would try every format that it knows, and hands some to other programs.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "PPM", "AVIF"

# What Pillow's plug-ins raise on a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)

_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """The picture as a writable, contiguous (H, W, 3) uint8 RGB array, with EXIF applied."""
    with _opened(path) as stored:
        turn = _UPRIGHT.get(_orientation(stored))
        is_deep = stored.mode.startswith(("I", "F")) or "RGB;16" in str(stored.tile[:1])
        image = _to_8_bits(stored, path) if is_deep else stored
        if turn is not None:
            image = image.transpose(turn)
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Pillow warns about going straight to RGB.
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """(width, height) of what `read_image` returns, from the file's header.

    A JPEG or PNG that does not end as it should is decoded, so that a file that was cut off is
    refused now and not in the middle of training.
    """
    with _opened(path) as image:
        width, height = image.size
        turned = _orientation(image) in (5, 6, 7, 8)
        if (ending := _ENDINGS.get(image.format or "")) and image.fp:
            image.fp.seek(-len(ending), os.SEEK_END)
            if image.fp.read() != ending:
                image.load()
        return (height, width) if turned else (width, height)


def verify_image(path: str | os.PathLike[str]) -> None:
    """Raise if `read_image` would, in less time: a JPEG is decoded at an eighth of its size."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a name, Pillow maps uncompressed TIFFs into memory and garbles the rotated ones.
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels")
            yield image
    except FileNotFoundError:
        raise InputError(f"{path}: image file not found.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not a picture in a known format, or damaged.") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: cannot read the picture: {error}.") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        # PNG's own getexif decodes every pixel to look for a tag behind them.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DAMAGE:  # Viewers, and Detectron2, show a picture with broken EXIF as it is stored.
        return 1


def _to_8_bits(image: ImageFile.ImageFile, path: str | os.PathLike[str]) -> Image.Image:
    """Scale by the bits that are in use, since cameras store 10, 12 or 14 of them in 16."""
    stated = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode == "RGB":  # Pillow keeps the high bytes, and in the other byte order the low.
        with _opened(path) as again:
            again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]
            values = 256 * values + np.asarray(again)
    depths = [stated] if stated < 16 else [1, 8, 10, 12, 14][image.mode != "F" :]
    top = next((2**bits - 1 for bits in depths if values.max() < 2**bits - 0.99), 2**16 - 1)
    return Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))


def _swapped(args: Any) -> Any:
    if isinstance(args, tuple):
        return _swapped(args[0]), *args[1:]
    return "RGB;16L" if args == "RGB;16B" else "RGB;16B"
