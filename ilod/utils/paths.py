"""Keeping this machine's paths out of the files that get passed on."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["portable", "text_without_paths"]

_FOLDERS = re.compile(r"""(?<![\w:/.~-])/(?:[^\n/'":]+/)+""")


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
    return _FOLDERS.sub(lambda match: _after_folders(match[0]), text)


def _after_folders(text: str) -> str:
    """A space ends a path, unless there really is a folder with that space in its name."""
    folders = text
    while " " in folders and not os.path.isdir(folders):
        folders = folders[: folders.rindex("/", 0, -1) + 1]
    return "/" * (folders == "/") + text_without_paths(text[len(folders) :])
