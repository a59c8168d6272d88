"""Reading and writing video as RGB frames, through OpenCV."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError

__all__ = ["VIDEO_SUFFIXES", "Video", "is_video"]

VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"

_SLACK = 1.5  # In frames. Lengths are rounded, and time stamps may start one frame late.
_RETRIES = 1000  # How many frames past a damaged one are tried.
_SEGMENT = b"\x18\x53\x80\x67"  # The element that holds all of a Matroska or WebM file.


def is_video(path: Path) -> bool:
    """Return whether a file's name is that of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES


class Video:
    """A video file, whose frames can be iterated over once. Its length is what its header claims.

    Args:
        path: the file.
        capture: OpenCV's reader of it.
        first: the first frame, which has already been read.
    """

    def __init__(self, path: Path, capture: Any, first: np.ndarray) -> None:
        self.cv2: Any = import_module("cv2")
        self.path, self.capture, self.first = path, capture, first
        self.rate = self.capture.get(self.cv2.CAP_PROP_FPS) or 25
        # The frames that have been read, and the position that their time stamps have reached.
        self.frames, self.reached = 0, 0.0

    @classmethod
    def open(cls, path: Path) -> "Video":
        """Open a video, or raise `InputError` if it has no readable frame."""
        if find_spec("cv2") is None:
            raise InputError(f"{path}: video needs OpenCV. Install py-opencv from conda-forge.")
        readable, first = (capture := _capture(path)).read()
        if not readable:
            raise InputError(f"{path}: not a video that OpenCV can read.")
        return cls(path, capture, first)

    def __len__(self) -> int:
        return max(int(self.capture.get(self.cv2.CAP_PROP_FRAME_COUNT)), 1)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield (H, W, 3) uint8 frames for as long as they can be decoded."""
        readable, frame = True, self.first
        while readable:
            self.frames += 1
            seconds = self.capture.get(self.cv2.CAP_PROP_POS_MSEC) / 1000
            self.reached = max(self.reached, seconds * self.rate + 1)
            yield self.cv2.cvtColor(frame, self.cv2.COLOR_BGR2RGB)
            readable, frame = self.capture.read()

    def require_whole(self) -> None:
        """Raise an `InputError` if the iteration ended before the video should have.

        An intact file may have fewer frames than it claims, if it was trimmed without re-encoding,
        has a variable frame rate, or has a sound track that goes on for longer.
        """
        if max(self.frames, self.reached) + _SLACK >= len(self):
            return
        resumes = any(self.capture.grab() for _ in range(min(len(self) - self.frames, _RETRIES)))
        if resumes or self._is_cut_off():
            raise InputError(
                f"{self.path}: the video is cut off or damaged. Only {self.frames} of its "
                f"{len(self)} frames could be read."
            )

    @contextmanager
    def copy_to(self, path: Path) -> Iterator[Callable[[np.ndarray], None]]:
        """Write an MP4 file of this video's size and rate.

        Yields:
            A function that adds an (H, W, 3) RGB frame. Call it once for each frame that is read.

        Raises:
            OSError: if the finished file lacks frames. OpenCV does not report a failed write.
        """
        cv2, size = self.cv2, self.first.shape[1::-1]
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        writer = cv2.VideoWriter(os.fsencode(path), codec, self.rate, size)
        try:
            if not writer.isOpened():
                raise OSError("OpenCV cannot start the video; the disk may be full")
            yield lambda frame: writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        if sum(iter(_capture(path).grab, False)) < self.frames:
            raise OSError("the video does not read back whole; the disk may be full")

    def _is_cut_off(self) -> bool:
        """MP4 and AVI files state their number of frames, and Matroska files their size."""
        with self.path.open("rb") as file:
            head = file.read(128)
        if (start := head.find(_SEGMENT) + len(_SEGMENT)) < len(_SEGMENT):
            is_counted = self.path.suffix.lower() not in (".mpg", ".mpeg", ".wmv")
            packets = _capture(self.path, self.cv2.CAP_FFMPEG, [self.cv2.CAP_PROP_FORMAT, -1])
            return is_counted and sum(iter(packets.grab, False)) < len(self)
        width = 9 - head[start].bit_length()  # Leading zeros give the width of the size.
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(head[start : start + width]) & unknown
        return size == unknown or start + width + size > self.path.stat().st_size


def _capture(path: Path, *options: Any) -> Any:
    # As bytes, since a string that is not Unicode, such as a Latin-1 name, crashes OpenCV.
    return import_module("cv2").VideoCapture(os.fsencode(path), *options)
