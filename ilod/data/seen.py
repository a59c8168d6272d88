"""The images that a model has been trained on, remembered by their content."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from .identity import content_hashes, perceptual_hashes, resemble
from .readers.dataset import Record

__all__ = ["Seen"]


@dataclass(frozen=True)
class Seen:
    """A set of images that holds neither their pixels nor their paths.

    Attributes:
        hashes: each image's perceptual hash by its content hash, both in hexadecimal.
        names: "folder/file" for images that a version 1 model folder lists by a path where they
            no longer are. Nothing else is known of these.
    """

    hashes: dict[str, str] = field(default_factory=dict)
    names: Sequence[str] = ()

    @classmethod
    def of(cls, files: Sequence[str]) -> "Seen":
        """Remember some image files, and the names of those that are missing."""
        records = [{"file_name": file} for file in files if os.path.isfile(file)]
        looks = [look.tobytes().hex() for look in perceptual_hashes(records)]
        missing = [_tail(file) for file in files if not os.path.isfile(file)]
        return cls(dict(zip(content_hashes(records), looks, strict=True)), missing)

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.hashes | other.hashes, sorted({*self.names, *other.names}))

    def among(self, records: Sequence[Record]) -> np.ndarray:
        """Find the records whose image is in the set, or is a near-duplicate of one that is.

        Returns:
            A boolean for each record.
        """
        found = self._named(records)
        if self.hashes:
            found |= np.array([own in self.hashes for own in content_hashes(records)], bool)
            looks = np.frombuffer(bytes.fromhex("".join(self.hashes.values())), np.uint8)
            found |= resemble(records, looks.reshape(len(self.hashes), -1))
        return found

    def _named(self, records: Sequence[Record]) -> np.ndarray:
        """A bare name such as 1.jpg counts only if nearly all the names are in the records too."""
        tails, known = [_tail(record["file_name"]) for record in records], set(self.names)
        bare = set(map(os.path.basename, known))
        if len(bare & set(map(os.path.basename, tails))) >= 0.9 * len(bare):
            tails, known = list(map(os.path.basename, tails)), bare
        return np.array([tail in known for tail in tails], bool)


def _tail(file: str) -> str:
    path = PurePath(file)
    return PurePath(path.parent.name, path.name).as_posix()
