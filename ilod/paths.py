"""Keeping this machine's paths out of the files that get passed on."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["portable", "text_without_paths"]

# A folder's name may have single spaces in it, so long as the path goes on after it.
_FOLDERS = re.compile(r"""(?<![\w:/.~-])/(?:[^\s/'"]+(?: [^\s/'",:]+)*/)+""")


def portable(value: Any) -> Any:
    """Shorten every absolute path in a string, a list or a config to its last part.

    Every model's weights have the same file name, so those keep their folder's name too.

    Returns:
        A copy of the same type.
    """
    if isinstance(value, Mapping):
        return type(value)({key: portable(item) for key, item in value.items()})  # type: ignore[call-arg]
    if isinstance(value, list | tuple):
        return type(value)(map(portable, value))
    if isinstance(value, str) and os.path.isabs(value):
        path = Path(value)
        return f"{path.parent.name}/{path.name}" if path.name == "model_final.pth" else path.name
    return value


def text_without_paths(text: str) -> str:
    """Return a text, such as a log's, with every absolute path cut to its last part."""
    return _FOLDERS.sub("", text)
