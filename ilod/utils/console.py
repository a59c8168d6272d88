"""What a person sees while a command runs. All of it goes to standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .paths import text_without_paths

__all__ = ["Meter", "logging_to", "say", "setup_logging", "track"]

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOGGERS = "detectron2", "fvcore", "ilod"


def say(text: str) -> None:
    """Print a message to standard error, unless the console is quiet."""
    console.print(text)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:  # The command shows a logged exception when it catches it.
            console.print(f"Warning: {record.getMessage()}", style="yellow")


def setup_logging(quiet: bool = False) -> None:
    """Show only the loggers' warnings on the console. With `quiet`, show nothing at all."""
    console.quiet = quiet
    logging.raiseExceptions = False  # On a full disk, the log is not the error to report.
    for logger in map(logging.getLogger, _LOGGERS):
        logger.setLevel(logging.INFO)
        logger.handlers = [_WarningHandler(logging.WARNING)]
        logger.propagate = False


class _PathlessFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return text_without_paths(super().format(record))


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy the log to a file while the block runs, with no absolute path in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_PathlessFormatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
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
    """Shows progress and time left: as a bar on a terminal, and as an occasional line elsewhere.

    Args:
        title: the text beside the bar.
        total: the number of items.
        done: the number of items that were finished earlier, as in a resumed training.
        brief: whether the work is usually short. It then prints nothing unless it takes a while.
    """

    SECONDS_BETWEEN_LINES = 20
    BRIEF_SECONDS = 3

    def __init__(self, title: str, total: int, done: int = 0, brief: bool = False) -> None:
        self.brief, self.last_line = brief, time.monotonic()
        self.interval = self.BRIEF_SECONDS if brief else self.SECONDS_BETWEEN_LINES
        self.count, self.clock = (
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        columns = TextColumn("{task.description}", markup=False), BarColumn(24), self.count
        note = TextColumn("{task.fields[note]}", markup=False)
        self.bar = Progress(*columns, self.clock, note, console=console, transient=True)
        self.bar.add_task(title, total=total, completed=done, note="")
        [self.task] = self.bar.tasks
        if console.is_terminal:
            self.bar.start()

    def update(self, done: int, note: str = "") -> None:
        """Set the number of finished items, and a text to show after it, such as ", loss 0.5"."""
        task, waited = self.task, time.monotonic() - self.last_line
        self.bar.update(task.id, completed=done, note=note)
        if done == task.total:
            self.close()
            if not self.brief or (task.finished_time or 0) > self.BRIEF_SECONDS:
                say(f"{task.description}: done in {self.clock.render(task)}{note}")
        elif not console.is_terminal and waited > self.interval:
            count, left = self.count.render(task), self.clock.render(task)
            say(f"{task.description}: {count.plain.strip()}, {left} left{note}")
            self.last_line, self.interval = self.last_line + waited, self.SECONDS_BETWEEN_LINES

    def close(self) -> None:
        """Remove the bar from the terminal."""
        if console.is_terminal:
            self.bar.stop()


@dataclass
class track:
    """Wraps an iterable, and shows a `Meter` while it is iterated over.

    Unlike rich's `track`, it keeps the iterable's length, which Detectron2's evaluation needs, and
    it also reports to a log file.

    Attributes:
        items: an iterable that has a length.
        title: the text beside the bar.
        brief: as for `Meter`.
    """

    items: Any
    title: str
    brief: bool = False

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator:
        total = len(self)
        meter, period = Meter(self.title, total, brief=self.brief), total // 1000 + 1
        with closing(meter):
            for done, item in enumerate(self.items, 1):
                yield item
                if done % period == 0 or done == total:  # An update takes longer than some items.
                    meter.update(done)
