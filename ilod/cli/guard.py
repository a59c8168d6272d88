"""Turning the errors that a user can mend into a message and an exit status."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError, Interrupted, is_out_of_memory

__all__ = ["plain_errors"]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with a message, and no traceback, on an error that a user can mend."""
    # Detectron2 and the export to TorchScript trip these, and a user can do nothing about them.
    warnings.filterwarnings("ignore", r"torch.meshgrid|`torch\.jit\.|pkg_resources is deprecated")
    try:
        yield
    except (InputError, FloatingPointError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as stop:
        print(f"Interrupted. {stop}".strip(), file=sys.stderr)
        sys.exit(128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "Error: the GPU ran out of memory. Lower SOLVER.IMS_PER_BATCH, "
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE or the image sizes under INPUT."
        )
