"""Finding files by paths that were written on another computer.

Paths are strings here, since pathlib would take most of the time of reading a large dataset.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from ...errors import InputError
from ...utils.ownership import is_output_folder, without_drawings
from .images import IMAGE_SUFFIXES
from .splits import is_split_folder, role

__all__ = ["IMAGE_FOLDERS", "LABEL_FOLDERS", "Folders", "name_key", "stem", "suffix"]

IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "pngimages")
LABEL_FOLDERS = ("annotations", "annotation", "labels", "label", "annots", "xmls", "xml")


def name_key(name: str) -> str:
    """Return a key that is equal for names of one file on Windows, on macOS or in a URL."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape")).casefold()


def stem(path: str) -> str:
    """Return a path's file name without its suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    """Return a path's suffix in lower case, with its dot."""
    return os.path.splitext(path)[1].lower()


class _Listing(NamedTuple):
    files: list[str]
    folders: list[str]
    by_stem: dict[str, list[str]]  # Of files and folders alike, by the `name_key` of the stem.


class Folders:
    """Lists each folder once, and looks names up without regard to case or separator.

    Hidden files are not listed, and a folder that does not exist is empty.
    """

    def __init__(self) -> None:
        self._list = cache(_list_folder)

    def files(self, folder: str, suffixes: Sequence[str]) -> list[str]:
        """Return the sorted paths of a folder's files that have one of the lower-case suffixes."""
        names = self._list(folder).files
        return [os.path.join(folder, name) for name in names if suffix(name) in suffixes]

    def subfolders(self, folder: str) -> list[str]:
        """Return the sorted paths of a folder's subfolders, except ilod's own output folders."""
        paths = (os.path.join(folder, name) for name in self._list(folder).folders)
        return [path for path in paths if not is_output_folder(path)]

    def split_folders(self, folder: str) -> dict[str, str]:
        """Return the paths of the subfolders that are named like a split, by their name."""
        paths = {os.path.basename(path): path for path in self.subfolders(folder)}
        return {name: path for name, path in paths.items() if is_split_folder(name)}

    def named(self, folder: str, names: Iterable[str]) -> list[str]:
        """Return the subfolders that have one of the lower-case `names`, in the names' order."""
        present = self._list(folder).folders
        return [os.path.join(folder, f) for name in names for f in present if f.lower() == name]

    def below(self, folder: str, depth: float = float("inf")) -> Iterator[str]:
        """Yield a folder and those up to `depth` levels under it. Links are entered once."""
        seen, pending = set(), [(folder, 0)]
        while pending:
            folder, level = pending.pop()
            if level <= depth and (real := os.path.realpath(folder)) not in seen:
                seen.add(real)
                yield folder
                pending += [(child, level + 1) for child in reversed(self.subfolders(folder))]

    def walk(self, folder: str, suffixes: Sequence[str]) -> Iterator[str]:
        """Yield the files with one of the suffixes at any depth of a folder, in a fixed order."""
        return (file for home in self.below(folder) for file in self.files(home, suffixes))

    def inputs(self, folder: str, suffixes: Sequence[str]) -> list[str]:
        """Return the files of `walk`, without the images and videos that ilod drew."""
        return without_drawings(list(self.walk(folder, suffixes)), self.below(folder))

    def holding(self, root: str, name: str, split: str) -> list[str]:
        """Search for an image that is in none of the usual folders.

        Args:
            root: the dataset's folder, which is searched three levels deep.
            name: the image's path, as its annotation gives it.
            split: the annotation's split. The folders of other splits are not searched.

        Returns:
            A list of the one folder that has the image, or an empty list if none or several do.
        """
        homes = [x for x in self.below(root, 3) if role(x[len(root) :]) in (None, role(split))]
        found = {path: home for home in reversed(homes) if (path := self.locate([home], name)[0])}
        originals = without_drawings(list(found), homes)
        return [found[originals[0]]] if len(originals) == 1 else []

    def with_stem(self, folder: str, name: str, suffixes: Sequence[str]) -> list[str]:
        """Return the files that are `name` plus a suffix. Exact spellings outrank the others."""
        similar = self._list(folder).by_stem.get(name_key(name), ())
        found = [file for file in similar if suffix(file) in suffixes]
        exact = [file for file in found if stem(file) == name]
        return [os.path.join(folder, file) for file in exact or found]

    def find(self, folder: str, relative: str) -> str | None:
        """Return the file or folder at a path `relative` to `folder`, or None if there is none."""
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
        """Find a file or folder by a path that is written in an annotation.

        The longest ending of the path that exists under one of the bases wins. That is what remains
        of an absolute path once a dataset has been copied.

        Args:
            bases: the folders that the path may be relative to, in order of preference.
            written: a relative or absolute path from any system, or a URL.

        Returns:
            The path that was found, or None; and whether its start had to be left off.
        """
        if bases and written in self._list(bases[0]).by_stem.get(name_key(stem(written)), ()):
            return os.path.join(bases[0], written), False
        written = written.replace("\\", "/")
        if os.path.isabs(written) and os.path.exists(written):
            return os.path.normpath(written), False
        # A URL's query is dropped, unless it holds the file, as in /local-files/?d=a%2Fb.jpg.
        written = re.sub(r"(\.\w+)\?\w[\w-]*=.*", r"\1", written.rstrip("/"))
        parts = re.split(r"/|%2[Ff]|\?d=", written)
        for start in range(len(parts)):
            for base in bases:
                if found := self.find(base, "/".join(parts[start:])):
                    return found, any(part != ".." for part in parts[:start])
        return None, False

    def counterparts(self, folder: str, old: Sequence[str], new: Sequence[str]) -> list[str]:
        """Return the folders that mirror `folder`, as labels/train mirrors images/train.

        Args:
            folder: a path. The last of its parts that has one of the `old` names is replaced.
            old: lower-case folder names.
            new: the lower-case names to try in that part's place.
        """
        tail = ""
        while os.path.basename(folder):
            folder, name = os.path.split(folder)
            if name.lower() in old:
                found = (self.find(other, tail) for other in self.named(folder, new))
                return [path for path in found if path]
            tail = f"{name}/{tail}"
        return []

    def images(self, folder: str) -> list[str]:
        """Return the sorted paths of a folder's images."""
        return self.files(folder, IMAGE_SUFFIXES)


def _list_folder(folder: str) -> _Listing:
    listing = _Listing([], [], defaultdict(list))
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except (FileNotFoundError, NotADirectoryError):
        return listing
    except OSError as error:
        raise InputError(f"{folder}: cannot list the folder: {error.strerror}.") from None
    for name, is_folder in entries:
        if not name.startswith(".") and name != "__MACOSX":
            (listing.folders if is_folder else listing.files).append(name)
            listing.by_stem[name_key(stem(name))].append(name)
    return listing
