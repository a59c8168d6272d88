"""The errors that a user can mend, which the commands print without a traceback."""

__all__ = ["InputError", "Interrupted", "NoDataset", "first_line", "is_out_of_memory"]


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""


class NoDataset(InputError):
    """A folder holds nothing that looks like a dataset's annotations."""


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a training, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that a GPU is full. cuDNN and cuBLAS have their own words for that."""
    signs = "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
