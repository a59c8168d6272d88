"""Stand-ins for the classes and functions of `torch.cuda`."""

import itertools
import weakref
from functools import partial
from types import SimpleNamespace

import torch

from .tape import Tape


class Stream:
    def __init__(self, gpu, device=None):
        self.gpu, self.index = gpu, gpu.index(device)
        self.device = torch.device("cuda", self.index)
        self.busy_until = 0.0  # On the virtual clock.
        self.capture = None

    def wait_stream(self, other):
        self.busy_until = max(self.busy_until, other.busy_until)

    def synchronize(self):
        self.gpu.wait(self.index, "Stream.synchronize")

    def is_capturing(self):
        return self.capture is not None


class Event:
    def __init__(self, gpu, enable_timing=False):
        self.gpu, self.timed = gpu, enable_timing

    def record(self, stream=None):
        self.stream = stream or self.gpu.streams[self.gpu.current]
        self.time = max(self.stream.busy_until, self.gpu.clock)

    def query(self):
        return False

    def synchronize(self):
        self.gpu.wait(self.stream.index, "Event.synchronize", reported=False)

    def elapsed_time(self, end):
        assert self.timed and end.timed
        return end.time - self.time


class Generator:
    """A device's default generator. The numbers themselves come from the CPU's."""

    def __init__(self):
        self.state = SimpleNamespace(capturing=False)
        for name in "manual_seed", "get_state", "set_state":
            setattr(self, name, getattr(torch.default_generator, name))

    def clone_state(self):
        return Generator()

    def graphsafe_set_state(self, other):
        self.state = other.state


class Graph:
    """As PyTorch 2.10's: if `capture_end` raises, it has cleaned nothing up."""

    def __init__(self, gpu):
        self.gpu, self.tape, self.invalid, self.random = gpu, Tape(), False, False

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        gpu = self.gpu
        self.stream, self.pool = gpu.streams[gpu.current], pool or object()
        if self.stream is gpu.default_streams[gpu.current]:
            gpu.fail("CUDA graphs must be captured on a non-default stream.")
        self.state = gpu.generators[gpu.current].state
        self.state.capturing = True
        gpu.allocators[gpu.current].begin_pool(self.pool)
        self.numbers = torch.default_generator.get_state()
        self.stream.capture = self

    def capture_end(self):
        gpu, allocator = self.gpu, self.gpu.allocators[self.stream.index]
        self.stream.capture = None
        with gpu.suspended():
            self.tape.undo(spoil=gpu.arithmetic)
        torch.default_generator.set_state(self.numbers)
        if self.invalid:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture\n"
                "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
            )
        allocator.end_pool(self.pool)
        weakref.finalize(self, allocator.release_pool, self.pool)
        self.state.capturing = False
        gpu.captures += 1
        gpu.graphs.add(self)

    def replay(self):
        if self.random and self.state is not self.gpu.generators[self.stream.index].state:
            self.gpu.fail("This graph draws from a generator state that has been replaced.")
        if self.random:
            self.gpu.require_usable_generator(self.stream.index)
        self.gpu.replays += 1
        with self.gpu.suspended(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self.gpu.arithmetic:
                self.tape.replay()


class Switch:
    """`torch.cuda.device` and `torch.cuda.stream`. A class, since PyTorch enters them by hand."""

    def __init__(self, gpu, device=None, stream=None):
        self.gpu, self.stream = gpu, stream
        self.index = stream.index if stream else gpu.current if device == -1 else gpu.index(device)

    def __enter__(self):
        gpu = self.gpu
        self.before = gpu.current, gpu.streams[self.index]
        gpu.current, gpu.streams[self.index] = self.index, self.stream or gpu.streams[self.index]

    def __exit__(self, *error):
        self.gpu.current = self.before[0]
        if self.stream:
            self.gpu.streams[self.index] = self.before[1]


def replacements(gpu):
    """What to put in place of each attribute of `torch.cuda`. `torch.cuda.graph` is PyTorch's."""
    pools = itertools.count(1)

    def allocator(device=None):
        return gpu.allocators[gpu.index(device)]

    def reset_peaks(device=None):
        own = allocator(device)
        own.peak_allocated, own.peak_reserved = own.allocated, own.reserved

    def empty_cache():
        for own in gpu.allocators:
            own.empty_cache()

    def properties(device=None):
        return SimpleNamespace(name="Simulated GPU", total_memory=gpu.memory)

    def set_debug_mode(mode):
        gpu.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    return {
        "is_available": lambda: True,
        "device_count": lambda: len(gpu.allocators),
        "current_device": lambda: gpu.current,
        "set_device": lambda device: setattr(gpu, "current", gpu.index(device)),
        "device": partial(Switch, gpu),
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: gpu.capability,
        "is_bf16_supported": lambda **_: gpu.capability >= (8, 0),
        "Stream": partial(Stream, gpu),
        "Event": partial(Event, gpu),
        "stream": lambda stream: Switch(gpu, stream=stream),
        "current_stream": lambda device=None: gpu.streams[gpu.index(device)],
        "synchronize": lambda device=None: gpu.wait(gpu.index(device), "synchronize", False),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_debug_mode,
        "CUDAGraph": partial(Graph, gpu),
        "graph_pool_handle": lambda: (0, next(pools)),
        "is_current_stream_capturing": lambda: gpu.streams[gpu.current].is_capturing(),
        "default_generators": gpu.generators,
        "manual_seed_all": lambda seed: None,
        "empty_cache": empty_cache,
        "mem_get_info": lambda device=None: (
            allocator(device).capacity - allocator(device).reserved,
            gpu.memory,
        ),
        "memory_allocated": lambda device=None: allocator(device).allocated,
        "memory_reserved": lambda device=None: allocator(device).reserved,
        "max_memory_allocated": lambda device=None: allocator(device).peak_allocated,
        "max_memory_reserved": lambda device=None: allocator(device).peak_reserved,
        "reset_peak_memory_stats": reset_peaks,
    }
