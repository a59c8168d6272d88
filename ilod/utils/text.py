"""Text, numbers and flags out of annotation files."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from .limits import require_modest_yaml, require_size

__all__ = ["flag", "number", "read_bytes", "read_lines", "read_text", "read_tree"]

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
# "1,234" is left out: it may be a thousand.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_FLAGS = {
    **dict.fromkeys(["", "0", "0.0", "false", "no", "none", "null", "unspecified"], 0),
    **dict.fromkeys(["1", "1.0", "true", "yes"], 1),
}


def read_bytes(path: str | Path, kind: str = "labels", head: int = -1) -> bytes:
    """A whole file, which must be within the limit for its `kind`, or only its `head`."""
    try:
        require_size(path, kind, None if head < 0 else 0)
        with open(path, "rb") as file:
            return file.read(head)
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None


def read_text(path: str | Path, kind: str = "labels", data: bytes | None = None) -> str:
    """A file, or the `data` of it, in Unicode or in the encoding that its XML declaration names."""
    declared = _DECLARED.match(data := read_bytes(path, kind) if data is None else data)
    try:
        return data.decode(declared[1].decode() if declared else json.detect_encoding(data))
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path}: not Unicode text ({error}). Save it as UTF-8.") from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each after its number."""
    return [(n, x.strip()) for n, x in enumerate(read_text(path).splitlines(), 1) if x.strip()]


def read_tree(path: str | Path) -> Any:
    """YAML or JSON as lists, dicts and strings only, so that names like `no` and `007` survive."""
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
    """`value` as a finite number, or None if it is not one."""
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
    """0 or 1; an absent value is 0. `what` names the file and the field in the error."""
    result = _FLAGS.get(str(value).strip().lower())
    if result is None:
        raise InputError(f"{what} is {value!r}; expected 0 or 1.")
    return result
