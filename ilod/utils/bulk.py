"""Helpers for work on every image or annotation of a large dataset."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain
from typing import Any

from .console import track

__all__ = ["gc_paused", "map_in_threads"]


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector while many lasting objects, such as dataset dicts, are built.

    Searching them for garbage would take a third of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def map_in_threads(
    function: Callable, items: Sequence, title: str, threads: int = 0, brief: bool = True
) -> list[Any]:
    """Apply a function that releases the GIL to each item, and show the progress.

    Args:
        function: takes one item. If it raises an error, the remaining work is cancelled.
        items: its inputs.
        title: the text beside the progress bar.
        threads: the number of threads. 0 takes one for each core, up to 16.
        brief: whether an item takes little time, so that a thread should take many at once.

    Returns:
        The results, in the order of the items.
    """
    size = min(len(items) // 100 + 1, 256) if brief else 1
    chunks = batched(items, size)
    pool = ThreadPoolExecutor(threads or min(os.cpu_count() or 1, 16))
    try:
        results = chain.from_iterable(pool.map(lambda chunk: list(map(function, chunk)), chunks))
        return [next(results) for _ in track(items, title, brief)]
    finally:
        pool.shutdown(cancel_futures=True)
