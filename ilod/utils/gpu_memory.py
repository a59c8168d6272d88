"""Going on when a GPU runs out of memory, by giving up what only serves speed."""

import logging
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

import torch

from ..errors import is_out_of_memory

__all__ = ["GRAPHS", "IMAGE_CACHES", "Expendables", "within_memory"]

logger = logging.getLogger(__name__)


class Expendable(Protocol):
    """An object that holds GPU memory only to save time."""

    def release(self) -> bool:
        """Free the GPU memory that this object holds, for good. Return whether it held any."""


class Expendables(WeakSet[Expendable]):
    """The living objects of one kind that hold GPU memory only to save time.

    Args:
        outcome: the words for the log that say what has been given up.
    """

    def __init__(self, outcome: str) -> None:
        super().__init__()
        self.outcome = outcome

    def release(self) -> str | None:
        """Release them all. Return `outcome` if that freed anything, and otherwise None."""
        released = [holder.release() for holder in self]
        return self.outcome if any(released) else None


GRAPHS = Expendables("its CUDA graphs are dropped")
IMAGE_CACHES = Expendables("its cache of images is dropped")


def within_memory[T](
    function: Callable[[], T],
    device: torch.device,
    shrink: Callable[[], str | None] = lambda: None,
) -> T:
    """Call `function`, and call it again each time that a GPU runs out of memory and some is freed.

    First the CUDA graphs are dropped, then the work is shrunk, and last the cached images go. If
    nothing is left to give up, the error is raised. Every attempt draws the same random numbers.

    Args:
        function: the work. If it fails, it must be possible to start it afresh.
        device: where it computes.
        shrink: makes the next attempt smaller and says how, or returns None if it cannot.

    Returns:
        The result of `function`.
    """
    if device.type != "cuda":
        return function()
    index = torch.cuda.current_device() if device.index is None else device.index
    generator = torch.cuda.default_generators[index]
    random_state = generator.get_state()
    while True:
        try:
            return function()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if not (outcome := GRAPHS.release() or shrink() or IMAGE_CACHES.release()):
                raise
        # Only here, outside the handler, are the tensors of the failed attempt freed.
        logger.warning("The GPU ran out of memory, so %s.", outcome)
        torch.cuda.empty_cache()
        generator.set_state(random_state)
