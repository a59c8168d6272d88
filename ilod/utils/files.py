"""Hashing files, and writing them so that a reader never sees half of one."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

__all__ = [
    "digest",
    "encode",
    "listing",
    "naming",
    "printable_json",
    "remove_leftovers",
    "replacing",
    "write_bytes",
    "write_json",
    "write_text",
]

_UNFINISHED = ".ilod-unfinished-"
# Matches the escape that `encode` gives a stray byte. The group matches other escapes, which stay.
_NOT_UNICODE = re.compile(rb"\\udc[89a-f][0-9a-f]|(\\ud[89ab]..\\u....|\\.)")


class _WriteError(OSError):
    """Its message already names the file."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` raised in the block, since that of a full disk names no file."""
    try:
        yield
    except (_WriteError, BrokenPipeError):
        raise
    except OSError as error:
        raise _WriteError(f"{path} cannot be written: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block ends without an error."""
    temporary = path.with_name(f"{_UNFINISHED}{uuid.uuid4().hex}{path.suffix or '.tmp'}")
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the new name with no content.
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process was writing. No other may be at work in the folder."""
    for path in folder.glob(f"{_UNFINISHED}*"):
        path.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write a file whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def encode(text: str) -> bytes:
    """Return UTF-8. A file name's bytes that are not UTF-8 become escapes that JSON reads back."""
    return text.encode(errors="backslashreplace")


def printable_json(content: bytes) -> bytes:
    """Return JSON that a strict parser takes: a byte of a name that is not UTF-8 becomes "?"."""
    return _NOT_UNICODE.sub(lambda found: found[1] or b"?", content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text whole or not at all."""
    write_bytes(path, encode(text))


def write_json(path: Path, value: Any) -> None:
    """Write JSON whole or not at all. `json.loads` gives every file name back as it was."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def listing(
    write: Callable[[str], Any], ensure_ascii: bool = False
) -> Iterator[Callable[[Any], None]]:
    """Write a JSON list an item at a time, laid out as by `write_json`.

    Args:
        write: takes each piece of the text.
        ensure_ascii: whether to escape other characters.

    Yields:
        A function that adds an item.
    """
    opening = "["

    def add(item: Any) -> None:
        nonlocal opening
        text = json.dumps([item], indent=1, ensure_ascii=ensure_ascii, allow_nan=False)
        write(opening + text[1:-2])
        opening = ","

    yield add
    write("[]\n" if opening == "[" else "\n]\n")


def digest(path: str | Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
