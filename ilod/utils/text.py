"""Reading text, numbers and flags from annotation files."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from .limits import require_modest_yaml, require_size

__all__ = ["flag", "number", "read_bytes", "read_head", "read_lines", "read_text", "read_tree"]

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
# "1,234" is left out: it may be a thousand.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_FLAGS = {
    **dict.fromkeys(["", "0", "0.0", "false", "no", "none", "null", "unspecified"], 0),
    **dict.fromkeys(["1", "1.0", "true", "yes"], 1),
}


def read_bytes(path: str | Path, kind: str = "labels", head: int = -1) -> bytes:
    """Read a file, or raise an `InputError` that names it.

    Args:
        path: the file.
        kind: the key of `MAX_BYTES` that limits its size.
        head: if not negative, only this many bytes are read, and the file may have any size.
    """
    try:
        require_size(path, kind, None if head < 0 else 0)
        with open(path, "rb") as file:
            return file.read(head)
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None


def read_head(path: str | Path) -> bytes:
    """Return a text file's first megabyte without the zero bytes of UTF-16, to search for ASCII."""
    return read_bytes(path, head=2**20).replace(b"\0", b"")


def read_text(path: str | Path, kind: str = "labels", data: bytes | None = None) -> str:
    """Read a file in UTF-8, UTF-16, UTF-32 or the encoding that its XML declaration names.

    Args:
        path: the file.
        kind: the key of `MAX_BYTES` that limits its size.
        data: its content, if that has already been read.
    """
    declared = _DECLARED.match(data := read_bytes(path, kind) if data is None else data)
    try:
        return data.decode(declared[1].decode() if declared else json.detect_encoding(data))
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path}: not Unicode text ({error}). Save it as UTF-8.") from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Return the number, from 1, and the stripped text of each line that is not blank."""
    return [(n, x.strip()) for n, x in enumerate(read_text(path).splitlines(), 1) if x.strip()]


def read_tree(path: str | Path) -> Any:
    """Read YAML or JSON with its scalars as strings, so that names like `no` and `007` survive."""
    text = read_text(path, "settings")
    try:
        if str(path).lower().endswith(".json"):
            return json.loads(text, parse_int=str)
        require_modest_yaml(text, path)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, json.JSONDecodeError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path}: malformed YAML or JSON: {cause}") from None


def number(value: object) -> float | None:
    """Return a number or its text as a finite float, or None if it is not one."""
    if isinstance(value, str) and "," in value and _DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def flag(value: object, what: str) -> int:
    """Return a flag such as "1" or "true" as 0 or 1. `what` names the field, for the error."""
    result = _FLAGS.get(str(value).strip().lower())
    if result is None:
        raise InputError(f"{what} is {value!r}; expected 0 or 1.")
    return result
