"""The errors that a user can mend, which the commands print without a traceback."""

__all__ = ["InputError"]


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""
