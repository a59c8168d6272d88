"""The hooks that a training adds to Detectron2's: saving on a signal, and showing progress."""

import signal
import threading
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from ..errors import Interrupted
from ..utils.console import Meter
from .launch import any_process

__all__ = ["ProgressHook", "SaveOnSignal"]


class SaveOnSignal(HookBase):
    """On SIGTERM or Ctrl-C, finishes the iteration and saves it. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self.handlers: dict[int, Any] = {}

    def before_train(self) -> None:
        """Take over the two signals, which only the main thread can do."""
        if threading.current_thread() is threading.main_thread():
            self.handlers = {
                x: signal.signal(x, self._note) for x in (signal.SIGINT, signal.SIGTERM)
            }

    def _note(self, number: int, _: Any) -> None:
        self.received = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    def after_step(self) -> None:
        """If any process has had a signal, save a checkpoint and raise `Interrupted`."""
        if any_process(bool(self.received)):
            done = self.trainer.iter + 1
            if done < self.trainer.max_iter:
                self.trainer.checkpointer.save(f"model_{done - 1:07d}", iteration=done - 1)
            comm.synchronize()
            message = f"Saved after iteration {done}; --resume goes on from there."
            raise Interrupted(message, self.received or signal.SIGTERM)

    def after_train(self) -> None:
        """Give the signals back to their earlier handlers."""
        for number, handler in self.handlers.items():
            signal.signal(number, handler)


class ProgressHook(HookBase):
    """Shows the progress and the loss of a training on the console, under a title."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.meter: Meter | None = None

    def before_train(self) -> None:
        """Start the display."""
        self.meter = Meter(self.title, self.trainer.max_iter, self.trainer.start_iter)

    def after_step(self) -> None:
        """Show the mean loss of the last 20 iterations."""
        if self.meter:
            loss = self.trainer.storage.history("total_loss").avg(20)
            self.meter.update(self.trainer.iter + 1, f", loss {loss:.3f}")

    def after_train(self) -> None:
        """End the display."""
        if self.meter:
            self.meter.close()
