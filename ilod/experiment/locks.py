"""Keeping two runs out of one folder. The system releases the lock of a process that dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.utils import comm
from filelock import FileLock, Timeout

from ..engine.launch import any_process
from ..errors import InputError
from ..utils.console import say

__all__ = ["locked"]


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Hold a folder's lock within a `with` block. Every process of a run must call this.

    Args:
        folder: it is created if need be.
        shared: whether runs are meant to share the folder, as they do a base step.

    Raises:
        InputError: if another run is using the folder. A `shared` folder is waited for instead.
    """
    lock = FileLock(folder / (".shared.lock" if shared else ".lock"))
    if comm.is_main_process():
        folder.mkdir(parents=True, exist_ok=True)

    def is_taken(seconds: float) -> bool:
        try:
            if comm.is_main_process():
                lock.acquire(timeout=seconds)
        except Timeout:
            return any_process(True)
        return any_process(False)

    try:
        if is_taken(0):
            if not shared:
                raise InputError(f"{folder} is in use by another run.")
            say(f"Waiting for the run that is training {folder}.")
            while is_taken(1):  # The processes meet every second, since one long wait times out.
                pass
        yield
    finally:
        lock.release()
