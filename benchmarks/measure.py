"""Timing calls and finding their peak memory."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice
from typing import Any

import torch

Runner = Callable[[Any], Any]


def _finish() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(run: Runner, batches: Sequence, calls: int) -> float:
    """The mean time of a call, with the device's queue empty before and after."""
    _finish()
    start = time.perf_counter()
    for batch in islice(cycle(batches), calls):
        run(batch)
    _finish()
    return (time.perf_counter() - start) * 1000 / calls


def side_by_side(runs: Sequence[Runner], batches: Sequence, calls: int, rounds: int) -> list[float]:
    """Each one's median over rounds in which they take turns, so that drift hits all alike."""
    times = [[milliseconds(run, batches, calls) for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def warmed(build: Callable[[], Runner], batches: Sequence, device: str) -> tuple[Runner, float]:
    """Build a runner, warm it up, and find its peak memory in MB.

    On a GPU that is all that it reserves. On a CPU it is what one call allocates at most.
    """
    gc.collect()
    if device == "cpu":
        run = build()
        run(batches[0])
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            run(batches[0])
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return run, max(accumulate(event.nbytes() for event in events)) / 2**20
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, run = torch.cuda.memory_reserved(), build()
    milliseconds(run, batches, 2 * len(batches))  # A graph is captured at the third call.
    return run, (torch.cuda.max_memory_reserved() - before) / 2**20
