"""Telling pictures apart by content without reading them whole."""

from pathlib import Path

__all__ = ["fingerprint"]

_HEAD_BYTES = 16384


def fingerprint(path: str | Path) -> tuple[bytes, int]:
    """A file's start and its length."""
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES), file.seek(0, 2)
