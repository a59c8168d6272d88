"""Replaying a function of tensors as CUDA graphs, one for each set of input shapes."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["CudaRecorder", "Replayer"]

logger = logging.getLogger(__name__)


class CudaRecorder:
    """The calls that need a GPU. All graphs share one memory pool, as only one runs at a time."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function` on the stream that records, which libraries set up on first use."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Without running any kernel: a call that replays `function`, and where it puts results."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            result = function()
        return graph.replay, result


class Replayer:
    """Runs a function eagerly the first time it meets some shapes, and as a graph from then on.

    The eager call is a real one that also warms up, so every call takes effect exactly once.
    A result is valid until the next call. Past `LIMIT` graphs, new shapes stay eager.
    """

    LIMIT = 24

    def __init__(self, recorder: CudaRecorder) -> None:
        self.recorder = recorder
        self.graphs: dict[Hashable, tuple[Sequence[Tensor], Callable[[], None], Any]] = {}
        self.warm: dict[Hashable, None] = {}
        self.broken = False

    def __call__(self, function: Callable, inputs: Sequence[Tensor], context: Hashable = ()) -> Any:
        """`context` must hold every Python value that `function` depends on and that may change."""
        key = context, *((x.shape, x.dtype) for x in inputs)
        if key in self.warm and len(self.graphs) < self.LIMIT and not self.broken:
            del self.warm[key]
            self._record(key, function, [x.clone() for x in inputs])
        if key not in self.graphs:
            self.warm[key] = None
            if len(self.warm) > self.LIMIT:
                del self.warm[next(iter(self.warm))]
            return self.recorder.run(lambda: function(*inputs))
        buffers, replay, result = self.graphs[key]
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(x)
        replay()
        return result

    def _record(self, key: Hashable, function: Callable, buffers: list[Tensor]) -> None:
        try:
            self.graphs[key] = buffers, *self.recorder.record(lambda: function(*buffers))
        except RuntimeError as error:
            self.broken = True
            logger.warning("Running without CUDA graphs, as recording one failed: %s", error)
