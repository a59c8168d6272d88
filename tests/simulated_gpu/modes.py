"""The two PyTorch modes through which every call on a tensor reaches the simulation.

`Placement` sees calls as Python code makes them, and decides which device each runs on. `Launches`
sees the operators that they break down into, those of the backward pass too.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU = torch.device("cpu")

# These compute nothing, or compare tensors that may be on different devices.
_BOOKKEEPING = {
    *("__set__", "_parse_to", "_has_compatible_shallow_copy_type", "untyped_storage"),
    *("__reduce_ex__", "__hash__", "view_as", "expand_as", "data_ptr", "dim", "size"),
}
_READS = {"tolist", "__repr__", "__format__"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# The host must wait for these, to learn a value or the shape of the result.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


class Placement(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _BOOKKEEPING:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        tensors = tensors_in(args) + tensors_in(kwargs)
        gpu.require_arrived(tensors)
        if name == "pin_memory":
            return gpu.pin(args[0])
        if name == "copy_":
            gpu.transfer(args[1], gpu.device_of(args[0]), kwargs.get("non_blocking", False))
            device = gpu.device_of(args[0])
        elif name in ("__getitem__", "__setitem__"):
            device = self._indexing(*args)
        else:
            device = self._common_device(name, tensors)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = gpu.resolve(kwargs["device"]), CPU
        if device is not None:
            self._check_call(name, device, args, kwargs)
        with gpu.running_on(device):
            result = function(*args, **kwargs)
        if name in _FROM_HOST_DATA and device is not None:  # No operator allocates these.
            with gpu.running_on(device):
                result = result if gpu.device_of(result) == device else result.clone()
        return result

    def _attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", ""), self.gpu.device_of(tensor)
        if device is not None and name in ("device", "is_cuda", "is_cpu"):
            return {"device": torch.device("cuda", device), "is_cuda": True, "is_cpu": False}[name]
        return getter(tensor)

    def _move(self, name, tensor, *args, **kwargs):
        gpu, copy = self.gpu, kwargs.pop("copy", False)
        if name != "to":
            index = args[0] if args else kwargs.pop("device", None)
            args = (name if index is None else index,)
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        source = device = gpu.device_of(tensor)
        if args and isinstance(args[0], torch.Tensor):
            device = gpu.device_of(args[0])
        elif target is not None:
            device = gpu.resolve(target)
        gpu.transfer(tensor, device, non_blocking)
        with gpu.running_on(device):
            options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
            result = tensor.to(copy=copy or device != source, **options)
        if non_blocking and device is None and source is not None:
            gpu.arrives_later(result, source)
        return result

    def _indexing(self, tensor, index, value=None):
        gpu, device = self.gpu, self.gpu.device_of(tensor)
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, torch.Tensor) and gpu.device_of(part) not in (None, device):
                gpu.fail("indices should be either on cpu or on the device of the indexed tensor")
            on_host = isinstance(part, torch.Tensor) and part.dim() and gpu.device_of(part) is None
            if device is not None and (on_host or isinstance(part, list)):
                gpu.wait(device, "an index from the host")
        if isinstance(value, torch.Tensor) and value.dim():
            gpu.transfer(value, device, False)
        return device

    def _common_device(self, name, tensors):
        found = [(self.gpu.device_of(x), x) for x in tensors]
        devices = {device for device, x in found if device is not None or x.dim()}
        if len(devices) > 1:
            self.gpu.fail(f"Expected all tensors to be on the same device, in {name}: {devices}")
        return devices.pop() if devices else None

    def _check_call(self, name, device, args, kwargs):
        gpu = self.gpu
        if name in ("numpy", "__array__"):
            gpu.fail("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
        if kwargs.get("generator") is not None:
            gpu.fail("Expected a 'cuda' device type for generator but found 'cpu'")
        if name == "interpolate" and args[0].dtype == torch.uint8:
            gpu.fail("interpolation is not implemented for 'Byte' on a GPU")
        if name.startswith("_fused_"):
            for row in zip(*(x for x in args[:4] if isinstance(x, list) and x), strict=True):
                if len({_strides(x) for x in row}) > 1:
                    gpu.fail("params, grads and states must have the same layout")
        is_data = name in _FROM_HOST_DATA and not isinstance(args[-1], torch.Tensor)
        if name in _READS or is_data:
            gpu.wait(device, name)
        elif name in _FROM_HOST_DATA:
            gpu.transfer(args[-1], device, False)


def _strides(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


class Launches(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        with torch._C.DisableTorchFunction():
            if (device := gpu.call_device) is None:
                return operator(*args, **kwargs)
            inputs = tensors_in(args) + tensors_in(kwargs)
            if _waits(operator, args, kwargs) and any(map(gpu.on_device, inputs)):
                gpu.wait(device, str(operator))
            if operator.namespace == "ilod" and gpu.current != device:  # A Triton kernel.
                gpu.fail(f"{operator} of cuda:{device} was launched on cuda:{gpu.current}")
            result = gpu.launch(device, operator, args, kwargs)
            given = {x.untyped_storage()._cdata for x in inputs}
            for tensor in tensors_in(result):
                if tensor.untyped_storage()._cdata not in given:
                    gpu.allocate(tensor, device)
            return result


def _waits(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(x.dtype == torch.bool for x in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING or (operator.namespace, name) == ("torchvision", "nms")
