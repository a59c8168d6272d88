"""Proving that ilod wrote a file, so that nothing else is replaced and no output becomes data.

The proof is the SHA-256 of the content, so a file that somebody has edited since is theirs. A text
that can hold a comment ends in its own hash, its seal. Other files are listed in a hidden ledger
in their folder.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from ..errors import InputError
from .files import digest, encode, naming, replacing, write_bytes

__all__ = [
    "PREDICTIONS",
    "OwnFiles",
    "earlier_drawings",
    "is_output_folder",
    "mark_output_folder",
    "numbered",
    "sealed",
    "without_drawings",
    "write_once",
]

PREDICTIONS = "predictions.json"

_LEDGER = ".ilod-written"
_MARKER = ".ilod-output"
_COMMENTS = {".html": "<!-- {} -->\n", ".md": "\n[//]: # ({})\n", ".tex": "% {}\n"}
_SEAL = "Written by ilod, which replaces it unless it is edited. SHA-256 "


def sealed(content: bytes, suffix: str, companion: bytes | None = None) -> bytes:
    """Append a comment that proves that ilod wrote a text.

    Args:
        content: the encoded text.
        suffix: that of its file: ".html", ".md" or ".tex".
        companion: the content of the CSV file beside a page, whose hash the page then holds too.

    Returns:
        The content to write.
    """
    comment = _COMMENTS[suffix.lower()]
    if companion is not None:
        content += encode(comment.format(f"CSV {hashlib.sha256(companion).hexdigest()}"))
    return content + encode(comment.format(_SEAL + hashlib.sha256(content).hexdigest()))


def _is_sealed(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in _COMMENTS:
        return False
    content = path.read_bytes()
    return sealed(content[: -len(sealed(b"", suffix))], suffix) == content


class OwnFiles:
    """Tells which files ilod wrote. It reads each ledger once, so make one for each command."""

    def __init__(self) -> None:
        self._ledgers: dict[str, dict[str, set[str]]] = {}

    def ledger(self, folder: str | Path) -> dict[str, set[str]]:
        """Return the hashes of what was written in a folder, by file name."""
        if (folder := os.fspath(folder)) not in self._ledgers:
            entries: dict[str, set[str]] = {}
            if os.path.isfile(file := os.path.join(folder, _LEDGER)):
                with suppress(OSError):  # One that cannot be read proves nothing.
                    for found, name in re.findall(rb"(\w{64})  (.+)", Path(file).read_bytes()):
                        entries.setdefault(os.fsdecode(name), set()).add(found.decode())
            self._ledgers.setdefault(folder, entries)
        return self._ledgers[folder]

    def is_recorded(self, path: Path) -> bool:
        """Return whether a file is, byte for byte, one that its folder's ledger lists."""
        hashes = self.ledger(path.parent).get(path.name, ())
        return bool(hashes) and path.is_file() and digest(path) in hashes

    def is_replaceable(self, path: Path) -> bool:
        """Return whether there is nothing at `path`, or only what ilod wrote there."""
        if path.is_symlink() or not path.is_file():
            return not os.path.lexists(path)
        page = path.with_suffix(".html")
        has_page = path.suffix == ".csv" and page.is_file() and _is_sealed(page)
        if has_page and encode(f"CSV {digest(path)}") in page.read_bytes():
            return True
        return self.is_recorded(path) or _is_sealed(path)

    def require_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise an `InputError` that names the first of `paths` that ilod may not replace."""
        for path in paths:
            if not self.is_replaceable(path):
                raise InputError(
                    f"{path} would be written over, and ilod cannot prove that it wrote what is "
                    "there. Choose another --out, or move or delete the file."
                )

    def free_name(self, path: Path) -> Path:
        """Return `path` if it is replaceable, and otherwise the first numbered name that is."""
        return next(filter(self.is_replaceable, numbered(path)))

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Write a file whole or not at all, and record it.

        Yields:
            A temporary path, which takes the place of `path` if the block ends without an error.

        Raises:
            InputError: if `path` holds other content, which ilod did not write.
        """
        with replacing(path) as temporary:
            yield temporary
            new = digest(temporary)
            if not (path.is_file() and digest(path) == new):  # Equal content loses nothing.
                self.require_replaceable([path])
            # The entry comes first, so that a kill leaves the old or the new file with its proof.
            if new not in (hashes := self.ledger(path.parent).setdefault(path.name, set())):
                with path.with_name(_LEDGER).open("ab") as ledger:
                    ledger.write(os.fsencode(f"{new}  {path.name}\n"))
                hashes.add(new)

    @contextmanager
    def writing_text(self, path: Path) -> Iterator[Callable[[str], int]]:
        """Do as `writing` does, but yield a function that takes the text a piece at a time."""
        with self.writing(path) as temporary, temporary.open("wb") as file:
            yield lambda text: file.write(encode(text))


def numbered(path: Path) -> Iterator[Path]:
    """Yield a.jpg, a-2.jpg, a-3.jpg and so on, as names to try for a file whose own is taken."""
    return chain([path], (path.with_stem(f"{path.stem}-{n}") for n in count(2)))


def write_once(path: Path, content: bytes) -> None:
    """Write a file that is the same in every run. Another file of that name is refused."""
    if not (path.is_file() and path.read_bytes() == content):
        OwnFiles().require_replaceable([path])
        write_bytes(path, content)


def mark_output_folder(folder: Path) -> None:
    """Keep a folder out of any dataset that it lies in. It can still be read by its own path."""
    with naming(folder / _MARKER):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).touch()


def is_output_folder(folder: str) -> bool:
    """Return whether a folder is marked as output, or holds a model or a training under way."""
    config = os.path.join(folder, "training.yaml")
    with suppress(OSError):
        if os.path.isfile(config) and b"\nILOD:" in Path(config).read_bytes():
            return True
    return any(os.path.isfile(os.path.join(folder, name)) for name in (_MARKER, "ilod.json"))


def earlier_drawings(folder: str | Path) -> set[str]:
    """Find what version 0.1.0 of `predict`, which kept no ledger, says that it drew in a folder.

    This is only a claim by name, so it never allows a file's content to be replaced.

    Returns:
        The paths of the drawings and of their listing, or nothing if there is no such listing.
    """
    listing = os.path.join(folder, PREDICTIONS)
    if not os.path.isfile(listing) or PREDICTIONS in OwnFiles().ledger(folder):
        return set()
    try:
        names = {x["file"] for x in json.loads(Path(listing).read_bytes()) if "detections" in x}
        paths = {os.path.join(folder, name + ending) for name in names for ending in ("", ".mp4")}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return set()
    return paths | {listing} if paths else set()


def without_drawings(files: list[str], folders: Iterable[str]) -> list[str]:
    """Leave out the images and videos that ilod drew.

    Args:
        files: the paths that were found under some folder.
        folders: those in it that may hold a predictions.json.

    Returns:
        The other files, in their order.
    """
    outputs, claimed = OwnFiles(), {path for home in folders for path in earlier_drawings(home)}
    # `predict --json` lists original images in the same form. So a listed file is a drawing only
    # if another file has its name.
    originals = {os.path.basename(file) for file in files if file not in claimed}
    return [
        file
        for file, (folder, name) in zip(files, map(os.path.split, files), strict=True)
        if not (file in claimed and {name, name.removesuffix(".mp4")} & originals)
        and not (name in outputs.ledger(folder) and outputs.is_recorded(Path(file)))
    ]
