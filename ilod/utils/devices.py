"""Choosing a device, computing on it, and moving tensors to it without waiting."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

__all__ = ["chosen_device", "default_device", "on_device", "require_device", "to_device"]


def default_device() -> str:
    """Return "cuda" if PyTorch finds a GPU, and otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def chosen_device(settings: Sequence[Any]) -> str:
    """Return the MODEL.DEVICE among some KEY, VALUE pairs, or else the default device."""
    given = dict(zip(settings[::2], settings[1::2], strict=False))
    return require_device(given.get("MODEL.DEVICE", default_device()))


def require_device(name: str) -> str:
    """Return `name`, a value of MODEL.DEVICE, or raise `InputError` if there is no such device."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {name!r}. Choose cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"MODEL.DEVICE is {name}, but PyTorch finds {count} GPUs.")
    return name


def on_device(device: torch.device) -> AbstractContextManager:
    """Make `device` the current one within a `with` block, if it is a GPU.

    PyTorch's operators follow their tensors, but Triton's kernels, streams, events and graphs all
    use the current device.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        with on_device(device):  # Pinning memory sets up the current device.
            return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
