"""Detectron2's writers of training metrics, made to name their file when a disk is full."""

import os
import time
import uuid
from pathlib import Path
from typing import Any

from detectron2.utils.events import CommonMetricPrinter, EventWriter, JSONWriter, TensorboardXWriter
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from ..utils.files import naming

__all__ = ["default_writers"]


def default_writers(folder: str, max_iter: int) -> list[EventWriter]:
    """Build the same writers as `detectron2.engine.default_writers`.

    Args:
        folder: where metrics.json and TensorBoard's events go.
        max_iter: the length of the training, for the log's estimate of the time left.

    Returns:
        The writers of the log, of metrics.json and of the events.
    """
    os.makedirs(folder, exist_ok=True)
    return [CommonMetricPrinter(max_iter), _Json(Path(folder, "metrics.json")), _Board(folder)]


class _Json(JSONWriter):
    def __init__(self, path: Path) -> None:
        self.path = path
        with naming(path):
            super().__init__(str(path))

    def write(self) -> None:
        with naming(self.path):
            super().write()

    def close(self) -> None:
        with naming(self.path):
            super().close()


class _EventFile:
    """Writes each event at once. TensorBoard's own thread would die unseen on a full disk."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder, f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}")
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_event(self, event: Any) -> None:
        with naming(self.path), self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


class _FileWriter(FileWriter):
    def __init__(self, folder: str) -> None:
        self.event_writer = _EventFile(folder)


class _SummaryWriter(SummaryWriter):
    def _get_file_writer(self) -> FileWriter:
        self.file_writer: Any = self.file_writer or _FileWriter(self.log_dir)
        return self.file_writer


class _Board(TensorboardXWriter):
    def __init__(self, folder: str) -> None:
        # The parent's constructor would start TensorBoard's thread in Detectron2 0.6.
        self._window_size, self._last_write = 20, -1
        self._writer = _SummaryWriter(folder)
