"""Replaying a function of tensors as CUDA graphs, at those input shapes where that pays."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import first_line
from ..utils.gpu_memory import GRAPHS

__all__ = ["Replayer"]

logger = logging.getLogger(__name__)


class _Graph(NamedTuple):
    inputs: list[Tensor]  # Where the graph reads its inputs.
    graph: torch.cuda.CUDAGraph
    result: Any  # Where it leaves its results.


class _Progress(Enum):
    WARM = auto()  # Libraries have compiled and tuned their kernels for these shapes.
    PROMISING = auto()  # A trial has shown that a graph is possible, and would be faster.
    EAGER = auto()


class Replayer:
    """Runs a function on the current GPU, eagerly or as a CUDA graph, with the same results.

    For each set of input shapes, the first call warms up and the second is a trial. The third is
    captured if the trial showed that the host is the bottleneck and that nothing in the function
    waits for the device, and if there is memory to spare. All of these are real calls, so each
    takes effect exactly once. If a capture fails, everything goes on eagerly.

    All graphs share one memory pool, so a result is valid only until the next call.
    """

    MAX_GRAPHS = 24
    # The host is the bottleneck if the device has at most this share of a call's time still to run
    # when the host has launched the last kernel.
    MAX_BACKLOG = 0.1
    # The free memory that a capture needs, in multiples of what a call allocates at its peak: once
    # for the pool, once for a call of another shape beside the pool, and some for fragmentation.
    HEADROOM = 2.5

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self._progress: dict[Hashable, _Progress] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._peak_bytes, self._stopped = 0, False
        self._reported: set[str] = set()
        GRAPHS.add(self)

    def __call__(self, function: Callable, inputs: Sequence, context: Hashable = ()) -> Any:
        """Return `function(*inputs)`.

        Args:
            function: takes and returns any structures of tensors on the current GPU.
            inputs: its arguments.
            context: every Python value that `function` depends on and that may change.
        """
        tensors = tree_leaves(inputs)
        key = context, *((x.shape, x.dtype) for x in tensors)
        if self._progress.get(key) is _Progress.PROMISING:
            self._progress[key] = _Progress.EAGER
            self._try_to_capture(key, function, inputs)
        if key in self.graphs:
            buffers, graph, result = self.graphs[key]
            for buffer, x in zip(buffers, tensors, strict=True):
                buffer.copy_(x)
            graph.replay()
            return result

        call = partial(function, *inputs)
        if self._stopped or len(self.graphs) >= self.MAX_GRAPHS:
            return self._run(call)
        if self._progress.get(key) is _Progress.WARM:
            return self._trial(key, call)
        result = self._run(call)
        self._progress.setdefault(key, _Progress.WARM)
        if len(self._progress) > 4 * self.MAX_GRAPHS:
            del self._progress[next(iter(self._progress))]
        return result

    def release(self) -> bool:
        """Drop the graphs, and capture no more. Return whether there were any."""
        had_graphs, self._stopped = bool(self.graphs), True
        self.graphs.clear()
        self._progress.clear()
        return had_graphs

    def _run(self, call: Callable[[], Any]) -> Any:
        """Call eagerly on the stream that captures, which libraries set up on first use."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                return call()
        finally:
            outer.wait_stream(self._stream)

    def _trial(self, key: Hashable, call: Callable[[], Any]) -> Any:
        """Call eagerly, and judge by this call whether to capture the next."""
        idle = torch.cuda.current_stream()
        start, launched, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))

        def timed() -> Any:
            result = call()
            launched.record(idle)  # On an idle stream, an event marks the host's time.
            end.record()
            return result

        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        resident, debug_mode = torch.cuda.memory_allocated(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                start.record(idle)
                result = self._run(timed)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.synchronize()

        self._progress[key] = _Progress.EAGER
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._report("No CUDA graph, as something in the model waits for the GPU.")
        elif launched.elapsed_time(end) > self.MAX_BACKLOG * start.elapsed_time(end):
            self._report("No CUDA graph for batches at which the host keeps the GPU busy.")
        else:
            self._progress[key] = _Progress.PROMISING
            self._peak_bytes = max(self._peak_bytes, torch.cuda.max_memory_allocated() - resident)
        return result

    def _try_to_capture(self, key: Hashable, function: Callable, inputs: Sequence) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < self.HEADROOM * self._peak_bytes:
            self._report("No CUDA graph for batches at which the GPU has no memory to spare.")
            return
        try:
            self.graphs[key] = self._capture(function, tree_map(Tensor.clone, inputs))
        except Exception as error:  # Whatever it was, the eager call will meet it if it is real.
            cause = first_line(error.__context__ or error)
            logger.warning("Going on without CUDA graphs, as capturing one failed: %s", cause)
            self.release()
        else:
            self._report("Replaying CUDA graphs, as the host cannot keep the GPU busy.")

    def _capture(self, function: Callable, inputs: Sequence) -> _Graph:
        """Record the kernels of a call without running them.

        `torch.cuda.graph` would not do. In PyTorch 2.10, a capture that CUDA has rejected leaves
        the stream current, the allocator recording and the random generator unusable.
        """
        graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        usable_state = generator.clone_state()
        with torch.cuda.stream(self._stream):
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = function(*inputs)
                finally:
                    graph.capture_end()
            except Exception:
                with contextlib.suppress(RuntimeError):  # Raised if the allocator is in order.
                    torch._C._cuda_endAllocateToPool(device, self._pool)
                    torch._C._cuda_releasePool(device, self._pool)
                GRAPHS.release()  # Every graph of the process draws from the state that goes.
                generator.graphsafe_set_state(usable_state)
                raise
        return _Graph(tree_leaves(inputs), graph, result)

    def _report(self, line: str) -> None:
        if line not in self._reported:
            self._reported.add(line)
            logger.info(line)
