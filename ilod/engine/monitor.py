"""Logging losses and catching divergence without making the GPU wait."""

import math
from collections import deque

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor

from .update import Scalars

__all__ = ["LossMonitor"]


class LossMonitor:
    """Reads an iteration's losses once the device has them, and `LAG` iterations late at most."""

    LAG = 2

    def __init__(self) -> None:
        self._pending: deque[tuple[int, list[str], Tensor, torch.cuda.Event | None]] = deque()

    def add(self, storage: EventStorage, scalars: Scalars, wait: bool = False) -> None:
        """Take an iteration's scalars, and log all those that have arrived from the device.

        Args:
            storage: where to log them. It gives the iteration's number.
            scalars: the losses and the gradient's norm.
            wait: whether to wait for these very scalars.

        Raises:
            FloatingPointError: if one is not finite.
        """
        values, ready = scalars.values.to("cpu", non_blocking=scalars.values.is_cuda), None
        if scalars.values.is_cuda:
            ready = torch.cuda.Event()
            ready.record(torch.cuda.current_stream(scalars.values.device))
        self._pending.append((storage.iter, scalars.names, values, ready))
        while self._pending:
            iteration, names, values, ready = self._pending[0]
            if ready is not None:
                if not (wait or len(self._pending) > self.LAG or ready.query()):
                    return
                ready.synchronize()
            self._pending.popleft()
            self._log(storage, iteration, dict(zip(names, values.tolist(), strict=True)))

    @staticmethod
    def _log(storage: EventStorage, iteration: int, values: dict[str, float]) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            raise FloatingPointError(
                f"Training diverged at iteration {iteration}: {', '.join(broken)} not finite. "
                "Lower the learning rate, or set ILOD.SOLVER.CLIP_NORM."
            )
        storage.put_scalars(**values)
