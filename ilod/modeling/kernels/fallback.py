"""A fast kernel that gives way to its plain form if it ever fails."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import first_line, is_out_of_memory

__all__ = ["Fallback"]

logger = logging.getLogger(__name__)


class Fallback:
    """Calls `fast` until that fails at some shape, and `plain` from then on.

    Args:
        name: the operation's name, for the log.
        fast, plain: two functions with the same arguments and results.

    Attributes:
        failure: why the fast form was given up, or None while it is in use.
    """

    def __init__(self, name: str, fast: Callable, plain: Callable) -> None:
        self.name, self.fast, self.plain = name, fast, plain
        self.failure: str | None = None

    def __call__(self, *args: Any) -> Tensor:
        """Return the result of whichever form is in use."""
        if self.failure is None:
            try:
                return self.fast(*args)
            except Exception as error:  # Triton may be missing, and its compiler raises many types.
                self.give_up(error)
        return self.plain(*args)

    def give_up(self, error: Exception) -> None:
        """Stop using the fast form because of `error`, or raise that if the kernel is not at fault.

        A lack of memory and a failed CUDA graph capture both have remedies of their own.
        """
        capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        if capturing or is_out_of_memory(error):
            raise error
        if self.failure is None:
            self.failure = first_line(error)
            logger.warning("Using the plain %s, as the fast one fails: %s", self.name, self.failure)
