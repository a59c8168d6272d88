"""What the writers of all formats share: the images' names, and sparing a user's corrections."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from ...errors import InputError
from ...utils.files import digest
from ...utils.ownership import OwnFiles, mark_output_folder, write_once
from ..readers.folders import name_key
from ..video import is_video

__all__ = ["DatasetWriter", "Detection", "Sample"]

Detection = dict[str, Any]  # As `ilod.predict` lists them, with a "class", "score" and "box".

_FRAME = re.compile(r"_\d{6,}$")
_NOT_PORTABLE = re.compile(r'^[.#\s]|\s$|[\\/:*?"<>|%\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]')


class Sample(NamedTuple):
    """An image of the dataset, which was made from the input `file` and lies at `image`."""

    file: Path
    image: Path
    width: int
    height: int
    labels: list[Detection]
    detections: list[Detection]


class DatasetWriter(ABC):
    """Writes images and their detections into a folder, in the layout of a subclass's format.

    The images are copied into one folder, as labelling tools expect, so a/x.jpg becomes a_x.jpg.
    Making a writer writes nothing.

    Args:
        folder: the dataset's folder.
        files: the images and videos, each with its path relative to what the user named.
        class_names: the model's classes.

    Raises:
        InputError: if the folder holds anything but what the same inputs put there, unedited.
    """

    IMAGES: ClassVar[str]  # The folder of the images.
    LABELS: ClassVar[str | None] = None  # The path of an image's own file, with {} for its stem.
    FILES: ClassVar[tuple[str, ...]]  # Those that describe the whole dataset.

    def __init__(
        self,
        folder: Path,
        files: Mapping[Path, Path],
        class_names: Sequence[str],
    ) -> None:
        self.folder, self.class_names = folder, list(class_names)
        self.outputs, self.stems = OwnFiles(), _flat_stems(files)
        self._require_own_folder()

    def _require_own_folder(self) -> None:
        """Labels left by other inputs would pass for this model's, so those are refused too."""
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file. Name a folder for --out.")
        videos = {stem for file, stem in self.stems.items() if is_video(file)}
        copies = {self._image_path(file): file for file in self.stems if not is_video(file)}
        stems = {path.stem for path in copies}
        for path in sorted(self.folder.rglob("[!.]*")):
            is_frame = _FRAME.sub("", path.stem) in videos
            if path.is_dir() or (is_frame and path.parent == self.folder / self.IMAGES):
                continue
            if path in copies and digest(path) == digest(copies[path]):
                continue
            is_label = self.LABELS and path == self.folder / self.LABELS.format(path.stem)
            is_shared = path.relative_to(self.folder).as_posix() in self.FILES
            if not (is_shared or (is_label and (is_frame or path.stem in stems))):
                raise InputError(
                    f"{self.folder} holds {path.relative_to(self.folder)}, which is not part of "
                    "this dataset. Choose a new or empty folder for --out."
                )
            self.outputs.require_replaceable([path])

    def _image_path(self, file: Path, frame: int | None = None) -> Path:
        ending = file.suffix if frame is None else f"_{frame:06d}.jpg"
        return self.folder / self.IMAGES / (self.stems[file] + ending)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Take calls of `add` in a `with` block, and complete the dataset at its end."""
        mark_output_folder(self.folder)  # Uncorrected labels stay out of a dataset around them.
        with self._describing():
            yield

    def add(
        self,
        file: Path,
        frame: int | None,
        pixels: np.ndarray,
        labels: list[Detection],
        detections: list[Detection],
    ) -> None:
        """Add an image, or a frame of a video.

        Args:
            file: one of `files`.
            frame: the index of the frame, or None for an image, which is copied byte for byte.
            pixels: (H, W, 3) uint8 RGB, as displayed.
            labels: the detections that become annotations.
            detections: all those in the image, for a format that also lists results.
        """
        if frame is None:
            content = file.read_bytes()
        else:
            Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=95)
            content = encoded.getvalue()
        # Not in the ledger, since readers take the images there for ilod's drawings.
        write_once(image := self._image_path(file, frame), content)
        self._annotate(Sample(file, image, pixels.shape[1], pixels.shape[0], labels, detections))

    def _streaming(self, name: str) -> AbstractContextManager[Callable[[str], Any]]:
        return self.outputs.writing_text(self.folder / name)

    def _write(self, name: str, text: str) -> None:
        with self._streaming(name) as write:
            write(text)

    @abstractmethod
    def _describing(self) -> AbstractContextManager[None]:
        """Return a context manager, by the end of which `FILES` are written."""

    @abstractmethod
    def _annotate(self, sample: Sample) -> None:
        """Record the annotations of an image."""


def _flat_stems(files: Mapping[Path, Path]) -> dict[Path, str]:
    """Give each file a stem that any system can hold, and that no other file or frame has."""
    stems, taken = {}, set()
    for file in sorted(files, key=is_video):
        plain = _NOT_PORTABLE.sub("_", os.path.splitext(files[file])[0])
        names = chain([plain], (f"{plain}-{number}" for number in count(2)))
        stems[file] = stem = next(name for name in names if name_key(name) not in taken)
        taken.add(name_key(stem))
        if _FRAME.search(stem):  # No video may take the stem that would give a frame this name.
            taken.add(name_key(_FRAME.sub("", stem)))
    return stems
