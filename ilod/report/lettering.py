"""Rendering text in any script, with whichever installed fonts have its characters."""

import math
import unicodedata
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from matplotlib import font_manager, get_data_path
from PIL import Image, ImageDraw, ImageFont

__all__ = ["letter", "spell"]

_BUNDLED = Path(get_data_path())
_DEFAULT = str(_BUNDLED / "fonts" / "ttf" / "DejaVuSans.ttf")


@lru_cache(maxsize=4096)
def letter(text: str, size: int) -> Image.Image:
    """Render one line of text as a mask with a margin. Its height depends only on `size`."""
    runs = [(part, _font(file, size)) for part, file in spell(text)]
    margin = max(size // 4, 2)
    width = math.ceil(sum(font.getlength(part) for part, font in runs))
    mask = Image.new("L", (width + 2 * margin, round(1.3 * size)))
    pen, x = ImageDraw.Draw(mask), float(margin)
    for part, font in runs:
        pen.text((x, size), part, fill=255, font=font, anchor="ls")
        x += font.getlength(part)
    return mask


def spell(text: str) -> list[tuple[str, str]]:
    """Split text into runs, each with a font file that has its characters.

    A character that no font has is spelled by its code point, as in [U+732B].
    """
    runs = []
    for file, group in groupby(unicodedata.normalize("NFC", text), _font_with):
        part = "".join(char if file else f"[U+{ord(char):04X}]" for char in group)
        runs.append((part, file or _DEFAULT))
    return runs


@cache
def _font_with(char: str) -> str | None:
    if not char.isprintable():
        return None
    if _has(_DEFAULT, char):
        return _DEFAULT
    # The other fonts that come with matplotlib hold mathematics and placeholder boxes.
    fonts = sorted(
        (font.style != "normal", font.weight not in (400, "normal"), font.fname)
        for font in font_manager.fontManager.ttflist
        if font.size == "scalable" and not Path(font.fname).is_relative_to(_BUNDLED)
    )
    usable = (file for *_, file in fonts if Path(file).is_file() and "LastResort" not in file)
    return next((file for file in usable if _has(file, char)), None)


def _has(file: str, char: str) -> bool:
    return font_manager.get_font(file).get_char_index(ord(char)) != 0


@lru_cache(maxsize=64)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
