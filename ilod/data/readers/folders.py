"""Finding files that were named on another computer.

Paths are strings here, since pathlib would take most of the time of reading a large data set.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from ...errors import InputError
from ...utils.ownership import is_output_folder, without_drawings
from .images import IMAGE_SUFFIXES
from .splits import role

__all__ = ["LABEL_FOLDERS", "PICTURE_FOLDERS", "Folders", "name_key", "stem", "suffix"]

PICTURE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages")
LABEL_FOLDERS = ("annotations", "annotation", "labels", "label", "annots", "xmls", "xml")


def name_key(name: str) -> str:
    """Equal for names that are one file on Windows or macOS, or in a URL."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape")).casefold()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


class _Listing(NamedTuple):
    files: list[str]
    folders: list[str]
    by_stem: dict[str, list[str]]  # Names of both kinds.


class Folders:
    """Lists each folder once, and looks names up without regard to case or separator."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing] = {}

    def files(self, folder: str, suffixes: Sequence[str]) -> list[str]:
        names = self._list(folder).files
        return [os.path.join(folder, name) for name in names if suffix(name) in suffixes]

    def subfolders(self, folder: str) -> list[str]:
        paths = (os.path.join(folder, name) for name in self._list(folder).folders)
        return [path for path in paths if not is_output_folder(path)]

    def named(self, folder: str, names: Iterable[str]) -> list[str]:
        """The subfolders that have one of the lower-case `names`, in that order."""
        present = self._list(folder).folders
        return [os.path.join(folder, f) for name in names for f in present if f.lower() == name]

    def below(self, folder: str, depth: float = float("inf")) -> Iterator[str]:
        """A folder and those in it, in a fixed order. Linked folders are entered once."""
        seen, pending = set(), [(folder, 0)]
        while pending:
            folder, level = pending.pop()
            if level <= depth and (real := os.path.realpath(folder)) not in seen:
                seen.add(real)
                yield folder
                pending += [(child, level + 1) for child in reversed(self.subfolders(folder))]

    def walk(self, folder: str, suffixes: Sequence[str]) -> Iterator[str]:
        """Files at any depth, in a fixed order."""
        return (file for home in self.below(folder) for file in self.files(home, suffixes))

    def inputs(self, folder: str, suffixes: Sequence[str]) -> list[str]:
        """The files of `walk`, less those that ilod drew."""
        return without_drawings(list(self.walk(folder, suffixes)), self.below(folder))

    def holding(self, root: str, name: str, split: str) -> list[str]:
        """The one folder of any name that has an image, if it is not another split's."""
        homes = [x for x in self.below(root, 3) if role(x[len(root) :]) in (None, role(split))]
        found = {path: home for home in reversed(homes) if (path := self.locate([home], name)[0])}
        originals = without_drawings(list(found), homes)
        return [found[originals[0]]] if len(originals) == 1 else []

    def with_stem(self, folder: str, name: str, suffixes: Sequence[str]) -> list[str]:
        """The files that are `name` plus a suffix; those spelled exactly so, if there are any."""
        similar = self._list(folder).by_stem.get(name_key(name), ())
        found = [file for file in similar if suffix(file) in suffixes]
        if len(found) > 1:
            found = [file for file in found if stem(file) == name] or found
        return [os.path.join(folder, file) for file in found]

    def find(self, folder: str, relative: str) -> str | None:
        """The file or folder at `relative` from `folder`."""
        for part in relative.replace("\\", "/").split("/"):
            if part == "..":
                folder = os.path.dirname(folder)
            elif part.startswith("."):  # Hidden names are not listed.
                folder = os.path.normpath(os.path.join(folder, part))
                if not os.path.exists(folder):
                    return None
            elif part:
                similar = self._list(folder).by_stem.get(name_key(stem(part)), [])
                if part not in similar:
                    matches = [name for name in similar if name_key(name) == name_key(part)]
                    if len(matches) != 1:
                        return None
                    part = matches[0]
                folder = os.path.join(folder, part)
        return folder

    def locate(self, bases: Sequence[str], written: str) -> tuple[str | None, bool]:
        """Find a path written in an annotation, and say whether its start had to be left off.

        The longest ending of `written` that exists under one of `bases` wins, which is what
        remains of an absolute path once a data set has been copied.
        """
        if bases and written in self._list(bases[0]).by_stem.get(name_key(stem(written)), ()):
            return os.path.join(bases[0], written), False
        written = written.replace("\\", "/")
        if os.path.isabs(written) and os.path.exists(written):
            return os.path.normpath(written), False
        # The tail of an address is a signature, or the file itself: /local-files/?d=a%2Fb.jpg.
        parts = re.split(
            r"/|%2[Ff]|\?d=", re.sub(r"(\.\w+)\?\w[\w-]*=.*", r"\1", written.rstrip("/"))
        )
        for start in range(len(parts)):
            for base in bases:
                if found := self.find(base, "/".join(parts[start:])):
                    return found, any(part != ".." for part in parts[:start])
        return None, False

    def counterparts(self, folder: str, these: Sequence[str], those: Sequence[str]) -> list[str]:
        """`folder` with its last part named as in `these` replaced by each of `those`.

        For example, labels/train for images/train.
        """
        tail = ""
        while os.path.basename(folder):
            folder, name = os.path.split(folder)
            if name.lower() in these:
                found = (self.find(other, tail) for other in self.named(folder, those))
                return [path for path in found if path]
            tail = f"{name}/{tail}"
        return []

    def pictures(self, folder: str) -> list[str]:
        return self.files(folder, IMAGE_SUFFIXES)

    def _list(self, folder: str) -> _Listing:
        if folder not in self._listings:
            listing = _Listing([], [], defaultdict(list))
            try:
                with os.scandir(folder) as scan:
                    entries = sorted((entry.name, entry.is_dir()) for entry in scan)
            except (FileNotFoundError, NotADirectoryError):
                entries = []
            except OSError as error:
                raise InputError(f"{folder}: cannot list the folder: {error.strerror}.") from None
            for name, is_folder in entries:
                if not name.startswith(".") and name != "__MACOSX":
                    (listing.folders if is_folder else listing.files).append(name)
                    listing.by_stem[name_key(stem(name))].append(name)
            self._listings[folder] = listing
        return self._listings[folder]
