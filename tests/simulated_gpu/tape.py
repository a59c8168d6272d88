"""What a CUDA graph holds: a fixed list of operators on fixed memory.

As with a real graph, Python code, Python numbers and shapes are frozen by the capture, the capture
itself changes no value, and the graph keeps no tensor alive.
"""

import weakref
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Address:
    """A device storage. Unless the capture allocated it, it must outlive the graph."""

    def __init__(self, storage):
        self.storage = weakref.ref(storage)


class View(NamedTuple):
    address: Address
    dtype: torch.dtype
    layout: tuple  # The offset, shape and strides.


class Operand:
    """Wraps a `View`, which pytrees would otherwise take apart."""

    def __init__(self, tensor, address):
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.view = View(address, tensor.dtype, layout)


class Tape:
    def __init__(self):
        self.calls = []
        self.addresses = weakref.WeakKeyDictionary()
        self.allocated = set()
        self.overwritten = {}  # The earlier contents of the storages that the capture wrote to.

    def record(self, operator, args, kwargs, run, on_device):
        """Note a call, and return the result of `run()`, which later calls need for its shape."""

        def operand(tensor):  # A kernel takes the value of a host scalar when it is launched.
            return Operand(tensor, self._address(tensor)) if on_device(tensor) else tensor.clone()

        inputs = tree_map_only(torch.Tensor, operand, (args, kwargs))
        for tensor in _written(operator, args, kwargs):
            address = self._address(tensor)
            if address not in self.allocated and address not in self.overwritten:
                self.overwritten[address] = tensor.untyped_storage().clone()
        result = run()
        outputs = [
            None if x.untyped_storage() in self.addresses else self._address(x)
            for x in _tensors(result)
        ]
        self.allocated.update(filter(None, outputs))
        if not operator.is_view:
            self.calls.append((operator, *inputs, outputs))
        return result

    def _address(self, tensor):
        storage = tensor.untyped_storage()
        return self.addresses.setdefault(storage, Address(storage))

    def undo(self, spoil):
        """Take back what the capture wrote, and spoil its results, as no kernel has really run."""
        for address, before in self.overwritten.items():
            if (storage := address.storage()) is not None:
                storage.copy_(before)
        self.overwritten.clear()
        for address in self.allocated if spoil else ():
            if (storage := address.storage()) is not None:
                storage.fill_(255)

    def replay(self):
        temporary = {}  # Stands in for the pool's memory under tensors that have since been freed.

        def tensor(operand):
            address, dtype, layout = operand.view
            storage = temporary[address] if address in temporary else address.storage()
            if storage is None:
                raise AssertionError("A CUDA graph reads memory that has been freed.")
            return torch.empty(0, dtype=dtype).set_(storage, *layout)

        for operator, args, kwargs, outputs in self.calls:
            args, kwargs = tree_map_only(Operand, tensor, (args, kwargs))
            for address, found in zip(outputs, _tensors(operator(*args, **kwargs)), strict=True):
                if address is not None and (storage := address.storage()) is not None:
                    storage.copy_(found.untyped_storage())
                elif address is not None:
                    temporary[address] = found.untyped_storage()


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _written(operator, args, kwargs):
    schema = operator._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    names = [x.name for x in schema if x.alias_info and x.alias_info.is_write]
    if "batch_norm" in operator.__name__ and given.get("training"):  # Its schema does not say so.
        names += ["running_mean", "running_var"]
    return _tensors([given.get(name) for name in names])
