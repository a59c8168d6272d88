"""The pictures and videos under the paths that a user names."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from ..data.readers.folders import Folders
from ..errors import InputError

__all__ = ["find_files"]


def find_files(paths: Sequence[str | Path], suffixes: Collection[str]) -> dict[Path, Path]:
    """Find the files of some kinds. ilod's outputs are left out of a folder that has others.

    Args:
        paths: files, and folders to search at any depth.
        suffixes: the lower-case endings of the names.

    Returns:
        Each file, with its path relative to the folder that all of `paths` have in common.
    """
    files, roots = [], []
    for given in paths:
        path = Path(os.path.abspath(Path(given).expanduser()))
        if not path.exists():
            raise InputError(f"{given}: no such file or folder.")
        found = map(Path, _walk(str(path), tuple(suffixes))) if path.is_dir() else [path]
        if not (usable := sorted(x for x in found if x.suffix.lower() in suffixes)):
            raise InputError(f"{given}: found no file that ends in {', '.join(suffixes)}.")
        files += usable
        roots.append(path if path.is_dir() else path.parent)
    root = os.path.commonpath(roots)
    return {file: file.relative_to(root) for file in files}


def _walk(folder: str, suffixes: Sequence[str]) -> list[str]:
    return Folders().inputs(folder, suffixes) or list(Folders().walk(folder, suffixes))
