"""Reading and writing video as RGB frames, through OpenCV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import replacing

__all__ = ["VIDEO_SUFFIXES", "Video"]

VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"


class Video:
    """Iterate once over its frames. Its length is what its header claims."""

    def __init__(self, path: Path) -> None:
        if find_spec("cv2") is None:
            raise InputError(f"{path}: video needs OpenCV. Install py-opencv from conda-forge.")
        import cv2

        self.cv2, self.capture = cv2, cv2.VideoCapture(str(path))
        readable, self.first = self.capture.read()
        if not readable:
            raise InputError(f"{path}: not a video that OpenCV can read.")

    def __len__(self) -> int:
        return max(int(self.capture.get(self.cv2.CAP_PROP_FRAME_COUNT)), 1)

    def __iter__(self) -> Iterator[np.ndarray]:
        readable, frame = True, self.first
        while readable:
            yield self.cv2.cvtColor(frame, self.cv2.COLOR_BGR2RGB)
            readable, frame = self.capture.read()

    @contextmanager
    def copy_to(self, path: Path | None) -> Iterator[Callable[[np.ndarray], None] | None]:
        """A function that adds a frame to an MP4 file of this video's size and rate."""
        if path is None:
            yield None
            return
        cv2, rate = self.cv2, self.capture.get(self.cv2.CAP_PROP_FPS) or 25
        with replacing(path) as temporary:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            writer = cv2.VideoWriter(str(temporary), codec, rate, self.first.shape[1::-1])
            if not writer.isOpened():
                raise InputError(f"{path}: OpenCV cannot write this video.")
            try:
                yield lambda frame: writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            finally:
                writer.release()
