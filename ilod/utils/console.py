"""What a person sees while a command runs. All of it goes to standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .paths import text_without_paths

__all__ = ["Meter", "logging_to", "say", "setup_logging", "track"]

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOGGERS = "detectron2", "fvcore", "ilod"


def say(text: str) -> None:
    console.print(text)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:  # An error that is on its way up will be shown there.
            console.print(f"Warning: {record.getMessage()}", style="yellow")


def setup_logging(quiet: bool = False) -> None:
    """Show warnings only, and leave Detectron2's detail to `logging_to`."""
    console.quiet = quiet
    logging.raiseExceptions = False  # On a full disk, the log is not the error to report.
    for logger in map(logging.getLogger, _LOGGERS):
        logger.setLevel(logging.INFO)
        logger.handlers = [_Warnings(logging.WARNING)]
        logger.propagate = False


class _WithoutPaths(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return text_without_paths(super().format(record))


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy the log to a file while the block runs, with no absolute path in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_WithoutPaths("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    loggers = [] if console.quiet else list(map(logging.getLogger, _LOGGERS))
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()


class Meter:
    """Progress and time left: a bar on a terminal, and an occasional line anywhere else."""

    SECONDS_BETWEEN_LINES = 20
    BRIEF_SECONDS = 3

    def __init__(self, title: str, total: int, done: int = 0, brief: bool = False) -> None:
        """Work that is usually `brief` leaves no line behind, unless it takes long."""
        self.title, self.total, self.first, self.brief = title, total, done, brief
        self.began = self.shown = time.monotonic()
        columns = TextColumn("{task.fields[title]}", markup=False), BarColumn(24)
        status = TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, status, console=console, transient=True)
        self.task = self.bar.add_task("", total=total, completed=done, title=title)
        if console.is_terminal:
            self.bar.start()

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        left = (now - self.began) * max(self.total - done, 0) / max(done - self.first, 1)
        status = f"{done}/{self.total}, {_clock(left)} left{note}"
        self.bar.update(self.task, completed=done, description=status)
        if done == self.total:
            self.close()
            if not self.brief or now - self.began > self.BRIEF_SECONDS:
                say(f"{self.title}: done in {_clock(now - self.began)}{note}")
        elif not console.is_terminal and now - self.shown > self.SECONDS_BETWEEN_LINES:
            say(f"{self.title}: {status}")
            self.shown = now

    def close(self) -> None:
        if console.is_terminal:
            self.bar.stop()


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class track:
    """Wraps something that has a length, and shows the progress of iterating over it."""

    def __init__(self, items: Any, title: str, brief: bool = False) -> None:
        self.items, self.title, self.brief = items, title, brief

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator:
        meter = Meter(self.title, len(self), brief=self.brief)
        try:
            for done, item in enumerate(self.items, 1):
                yield item
                meter.update(done)
        finally:
            meter.close()
