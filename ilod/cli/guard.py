"""Turning the errors that a user can mend into a message and an exit status."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError

__all__ = ["plain_errors"]


@contextmanager
def plain_errors() -> Iterator[None]:
    # Detectron2 0.6 trips these in every run, and a user can do nothing about them.
    warnings.filterwarnings(
        "ignore", "torch.meshgrid|`torch.jit.script|pkg_resources is deprecated"
    )
    try:
        yield
    except (InputError, FloatingPointError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
