"""The images that a model has been trained on, remembered by their content."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath

import numpy as np

from ..checkpoint.model_folder import ModelFolder
from ..config.keys import lookup
from ..config.yaml_files import read_yaml
from ..errors import InputError
from ..utils.files import write_json
from ..utils.text import read_bytes
from .identity import content_hashes, perceptual_hashes, resemble
from .readers.dataset import Record

__all__ = ["Seen", "seen_by"]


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
        perceptual = [x.tobytes().hex() for x in perceptual_hashes(records)]
        missing = [_folder_and_name(file) for file in files if not os.path.isfile(file)]
        return cls(dict(zip(content_hashes(records), perceptual, strict=True)), missing)

    def save(self, folder: ModelFolder) -> None:
        """Write the set into a model folder."""
        write_json(folder.seen, asdict(self))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.hashes | other.hashes, sorted({*self.names, *other.names}))

    def among(self, records: Sequence[Record]) -> np.ndarray:
        """Find the records whose image is in the set, or is a near-duplicate of one that is.

        Returns:
            A boolean for each record.
        """
        found = self._named(records)
        if self.hashes:
            found |= np.array([x in self.hashes for x in content_hashes(records)], bool)
            bits = np.frombuffer(bytes.fromhex("".join(self.hashes.values())), np.uint8)
            found |= resemble(records, bits.reshape(len(self.hashes), -1))
        return found

    def _named(self, records: Sequence[Record]) -> np.ndarray:
        """Find records by name. A file name alone counts if nearly all the names occur in them."""
        tails, known = (
            [_folder_and_name(record["file_name"]) for record in records],
            set(self.names),
        )
        bare = set(map(os.path.basename, known))
        if len(bare & set(map(os.path.basename, tails))) >= 0.9 * len(bare):
            tails, known = list(map(os.path.basename, tails)), bare
        return np.array([tail in known for tail in tails], bool)


def seen_by(weights: str) -> Seen:
    """Return the images that some weights were trained on. Only a model folder knows any."""
    if (folder := ModelFolder.of(weights)) is None:
        return Seen()
    path = folder.split if folder.format_version == 1 else folder.seen
    try:
        content = json.loads(read_bytes(path)) if path.is_file() else {}
        seen = Seen.of(content.get("train", [])) if path == folder.split else Seen(**content)
        bytes.fromhex("".join(seen.hashes.values()))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    return seen | _seen_before(folder) if path == folder.split else seen


def _seen_before(folder: ModelFolder) -> Seen:
    """Return what the earlier steps saw, which a version 1 folder does not list itself."""
    training = folder.path / "training.yaml"
    start = Path(lookup(read_yaml(training), "MODEL.WEIGHTS", "") if training.is_file() else "")
    for weights in map(str, (start, folder.path.parent / start.parent.name / start.name)):
        earlier = ModelFolder.of(weights)
        if earlier and folder.steps and earlier.steps == folder.steps[:-1]:
            return seen_by(weights)
    return Seen()


def _folder_and_name(file: str) -> str:
    path = PurePath(file)
    return PurePath(path.parent.name, path.name).as_posix()
