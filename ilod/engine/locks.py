"""Keeping two runs out of one folder. The system releases the lock of a process that dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.utils import comm
from filelock import FileLock, Timeout

from ..console import say
from ..errors import InputError

__all__ = ["locked"]


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Refuse a folder that another run is using or, if runs are meant to share it, wait for it."""
    lock = FileLock(folder / (".shared.lock" if shared else ".lock"))
    if comm.is_main_process():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if not shared:
                raise InputError(f"{folder} is in use by another run.") from None
            say(f"Waiting for the run that is training {folder}.")
            lock.acquire()
    try:
        comm.synchronize()
        yield
    finally:
        lock.release()
