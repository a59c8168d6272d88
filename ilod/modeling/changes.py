"""Noticing when a user changes a model whose weights have been folded into faster forms."""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as nn_module

__all__ = ["ChangeDetector", "has_hooks"]

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(nn_module, f"_global{name}") for name in _HOOKS]


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of `modules` would run a forward or backward hook."""
    return any(_GLOBAL_HOOKS) or any(getattr(x, name) for x in modules for name in _HOOKS)


class ChangeDetector:
    """Tells, in microseconds, whether some modules are still as they were when it was made.

    It notices new hooks, replaced submodules and tensors, weights that are frozen or thawed, and
    any write to a constant tensor. A write through `weight.data` does not raise the tensor's
    version. So each constant is marked as copy-on-write, a mark that PyTorch takes off at the
    first write by any route. Nothing is copied, since no other tensor shares the memory.

    Args:
        modules: the modules to watch, without their children.
        training: if True, the weights that require a gradient are expected to change.
    """

    def __init__(self, modules: list[nn.Module], training: bool) -> None:
        names = "_modules", "_parameters", "_buffers", *_HOOKS
        self._dicts = [getattr(x, name) for x in modules for name in names] + _GLOBAL_HOOKS
        self._members = self._read_members()
        self._weights = [x for module in modules for x in module.parameters(recurse=False)]
        self._trainable = [x.requires_grad for x in self._weights]
        # A CUDA graph reads even a changing weight at a fixed address.
        self._changing = [x for x in self._weights if training and x.requires_grad]
        self._addresses = [x.data_ptr() for x in self._changing]

        constants: list[Tensor] = [x for x in self._weights if not (training and x.requires_grad)]
        for module in modules:
            if not getattr(module, "track_running_stats", False):
                constants += module.buffers(recurse=False)
        self._marked: list[Tensor] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        for tensor in constants:
            try:
                torch._lazy_clone(tensor.detach())
                self._marked.append(tensor)
            except RuntimeError:  # Memory that is shared, or belongs to NumPy, takes no mark.
                self._copied.append((tensor, tensor.detach().clone()))

    def _read_members(self) -> list[object]:
        return [member for members in filter(None, self._dicts) for member in members.values()]

    @property
    def changed(self) -> bool:
        """Whether anything that is watched has changed."""
        members = self._read_members()
        return not (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and all(map(torch._C._is_cow_tensor, self._marked))  # type: ignore[attr-defined]
            and all(torch.equal(*pair) for pair in self._copied)
            and [x.requires_grad for x in self._weights] == self._trainable
            and [x.data_ptr() for x in self._changing] == self._addresses
        )
