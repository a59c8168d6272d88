"""Reading images as a viewer displays them."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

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


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an image, with its EXIF orientation applied.

    Returns:
        A writable, contiguous (H, W, 3) uint8 array in RGB order.

    Raises:
        InputError: if the file is missing, damaged, too large or in an unknown format.
    """
    with _opened(path) as stored:
        orientation = _orientation(stored)
        is_deep = stored.mode.startswith(("I", "F")) or "RGB;16" in str(stored.tile[:1])
        image = _to_8_bits(stored, path) if is_deep else stored
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Pillow warns about going straight to RGB.
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if orientation == 1:
        return pixels
    bare = Image.fromarray(pixels)  # Without the file's other tags, which Pillow may fail to copy.
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return np.array(ImageOps.exif_transpose(bare))


def image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Return the width and height of what `read_image` would return, from the file's header.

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
    """Raise an `InputError` if `read_image` would. A JPEG is decoded at an eighth of its size."""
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
        raise InputError(f"{path}: not an image in a known format, or damaged.") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: cannot read the image: {error}.") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        # PNG's own getexif decodes every pixel to look for a tag behind them.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DAMAGE:  # Viewers, and Detectron2, show an image with broken EXIF as it is stored.
        return 1


def _to_8_bits(image: ImageFile.ImageFile, path: str | os.PathLike[str]) -> Image.Image:
    """Scale by the bits that are in use, since cameras store 10, 12 or 14 of them in 16."""
    stated = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode == "RGB":  # Pillow gave the high bytes. Reading again byte-swapped gives the low.
        with _opened(path) as again:
            again.tile = [x._replace(args=_other_byte_order(x.args)) for x in again.tile]
            values = 256 * values + np.asarray(again)
    usual = [1, 8, 10, 12, 14] if image.mode == "F" else [8, 10, 12, 14]  # Floats may end at 1.
    depths = [stated] if stated < 16 else usual
    top = next((2**bits - 1 for bits in depths if values.max() < 2**bits - 0.99), 2**16 - 1)
    return Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))


def _other_byte_order(args: Any) -> Any:
    if isinstance(args, tuple):
        return _other_byte_order(args[0]), *args[1:]
    return "RGB;16L" if args == "RGB;16B" else "RGB;16B"
