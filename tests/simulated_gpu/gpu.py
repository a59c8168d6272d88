"""The state of the simulated devices, and installing them in PyTorch."""

import contextlib
import importlib
import warnings
import weakref
from unittest import mock

import torch
from detectron2.modeling import anchor_generator
from torch.utils._python_dispatch import _disable_current_modes

from . import cuda, kernels
from .memory import Allocator
from .modes import Launches, Placement

GB = 2**30


class SimulatedGPU(contextlib.ExitStack):
    """A context in which PyTorch has two CUDA devices.

    Args:
        memory: the bytes of each device.
        overhead: the bytes of those that the allocator cannot have.
        capability: (7, 5) is a T4, and from (8, 0) on a card computes in bf16.
        arithmetic: if False, large tensors are not computed and replays do nothing, which is
            enough for tracing allocations.

    Attributes:
        kernel_time: how long a kernel runs, where launching one takes the host 1.
        violations: each error that a real GPU would have raised, even if it was caught.
        captures, replays: how many graphs were captured, and how often one was replayed.
        graphs: the graphs that are still alive.
        waits: what the host has waited for.
    """

    def __init__(self, memory=16 * GB, overhead=0, capability=(7, 5), arithmetic=True):
        super().__init__()
        self.memory, self.capability, self.arithmetic = memory, capability, arithmetic
        self.allocators = [Allocator(memory - overhead) for _ in range(2)]
        self.generators = tuple(cuda.Generator() for _ in self.allocators)
        self.current = 0
        self.default_streams = [cuda.Stream(self, index) for index in range(2)]
        self.streams = list(self.default_streams)
        self.call_device = None  # That of the call under way; None stands for the host.
        self.clock, self.kernel_time, self.sync_debug_mode = 0.0, 0.1, 0
        self.violations, self.waits, self.captures, self.replays = [], [], 0, 0
        self.graphs = weakref.WeakSet()
        self._devices = {}  # By the address of a storage.
        self._pinned, self._in_flight = weakref.WeakSet(), weakref.WeakKeyDictionary()

    def __enter__(self):
        deformable = importlib.import_module("detectron2.layers.deform_conv")
        offsets = kernels.offsets_from_the_host(anchor_generator._create_grid_offsets)
        patches = {
            torch.cuda: cuda.replacements(self),
            torch.accelerator: {"current_stream": lambda: torch.cuda.current_stream()},
            torch.cuda.graph: {"default_capture_stream": None},
            torch.backends.cuda: {"is_built": lambda: True},
            torch.autograd: {"_engine_run_backward": self._backward()},
            torch._C: {
                "_group_tensors_by_device_and_dtype": self._grouping(),
                "_cuda_endAllocateToPool": lambda i, pool: self.allocators[i].end_pool(pool),
                "_cuda_releasePool": lambda i, pool: self.allocators[i].release_pool(pool),
            },
            torch: {
                "autocast": _CpuAutocast,
                "cudnn_convolution_relu": kernels.cudnn_convolution_relu,
                "cudnn_convolution_add_relu": kernels.cudnn_convolution_add_relu,
            },
            deformable: {"_C": kernels.DEFORMABLE},
            anchor_generator: {"_create_grid_offsets": offsets},
        }
        for owner, values in patches.items():
            self.enter_context(mock.patch.multiple(owner, create=True, **values))
        self.enter_context(Placement(self))
        self.enter_context(Launches(self))
        return self

    def _backward(self):
        """Autograd runs Python code too, on a thread whose current device is the gradient's."""
        run = torch.autograd._engine_run_backward

        def backward(outputs, *args, **kwargs):
            with torch._C.DisableTorchFunction():
                device = self.device_of(outputs[0])
            with cuda.Switch(self, device), self.running_on(device), Placement(self):
                return run(outputs, *args, **kwargs)

        return backward

    def _grouping(self):
        """Optimizers group tensors by device in C++, which sees through the simulation."""
        group = torch._C._group_tensors_by_device_and_dtype

        def grouped(*args):
            return {
                (lists[0][0].device, dtype): (lists, indices)
                for (_, dtype), (lists, indices) in group(*args).items()
            }

        return grouped

    def index(self, device):
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        if index is not None and index >= len(self.allocators):
            self.fail("CUDA error: invalid device ordinal")
        return self.current if index is None else index

    def resolve(self, device):
        """The index of a CUDA device, or None for the host."""
        return None if torch.device(device).type == "cpu" else self.index(device)

    def device_of(self, tensor):
        return self._devices.get(tensor.untyped_storage()._cdata)

    def on_device(self, tensor):
        return self.device_of(tensor) is not None

    @contextlib.contextmanager
    def running_on(self, device):
        outer, self.call_device = self.call_device, device
        try:
            yield
        finally:
            self.call_device = outer

    @contextlib.contextmanager
    def suspended(self):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    def fail(self, message):
        self.violations.append(message)
        raise RuntimeError(message)

    def allocate(self, tensor, device):
        storage, allocator = tensor.untyped_storage(), self.allocators[device]
        if storage._cdata not in self._devices:
            block = allocator.allocate(storage.nbytes(), self.streams[device])
            self._devices[storage._cdata] = device
            weakref.finalize(storage, self._free, storage._cdata, allocator, block).atexit = False

    def _free(self, address, allocator, block):
        del self._devices[address]
        allocator.free(*block)

    def launch(self, device, operator, args, kwargs):
        """Run an operator on the device's current stream, or add it to that stream's capture."""
        stream, is_random = self.streams[device], torch.Tag.nondeterministic_seeded in operator.tags

        def run():
            if self.arithmetic:
                return operator(*args, **kwargs)
            return kernels.without_arithmetic(operator, args, kwargs)

        if stream.capture is not None:
            stream.capture.random |= is_random
            return stream.capture.tape.record(operator, args, kwargs, run, self.on_device)
        if any(other.capture for other in self.streams):
            self.fail(f"{operator} ran on cuda:{device}, outside the capture that is under way.")
        if is_random:
            self.require_usable_generator(device)
        self.clock += 1
        stream.busy_until = max(stream.busy_until, self.clock) + self.kernel_time
        return run()

    def require_usable_generator(self, device):
        if self.generators[device].state.capturing:
            self.fail("Offset increment outside graph capture encountered unexpectedly.")

    def wait(self, device, cause, reported=True):
        """The host waits for a device. PyTorch's debug mode sees only the `reported` waits."""
        if (capture := self.streams[device].capture) is not None:
            capture.invalid = True
            self.fail(f"CUDA error: operation not permitted when stream is capturing: {cause}")
        if reported:
            self.waits.append(cause)
            if self.sync_debug_mode == 2:
                raise RuntimeError("called a synchronizing CUDA operation")
            if self.sync_debug_mode == 1:
                warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.clock = max(self.clock, self.streams[device].busy_until)
        for storage in [x for x, source in self._in_flight.items() if source == device]:
            del self._in_flight[storage]

    def pin(self, tensor):
        if self.on_device(tensor):
            self.fail("cannot pin a cuda tensor")
        with self.running_on(None):
            pinned = tensor.clone()
        self._pinned.add(pinned.untyped_storage())
        return pinned

    def transfer(self, tensor, target, non_blocking):
        """Account for copying a tensor to the device `target`, or to the host if that is None."""
        if (source := self.device_of(tensor)) == target or None not in (source, target):
            return
        device = source if target is None else target
        is_queued = non_blocking and (target is None or tensor.untyped_storage() in self._pinned)
        if not is_queued or self.streams[device].capture:
            self.wait(device, "a copy between host and device")

    def arrives_later(self, tensor, source):
        self._in_flight[tensor.untyped_storage()] = source

    def require_arrived(self, tensors):
        if self._in_flight and any(x.untyped_storage() in self._in_flight for x in tensors):
            self.fail("The host read a copy from a device without waiting for that device.")


class _CpuAutocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)
