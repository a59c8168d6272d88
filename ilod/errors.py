"""The errors that a user can mend, which the commands print without a traceback."""

__all__ = ["InputError", "Interrupted"]


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a training, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
