"""Choosing a device, and moving tensors to a GPU without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["chosen_device", "default_device", "to_device"]


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def chosen_device(settings: Sequence[Any]) -> str:
    """MODEL.DEVICE among some KEY VALUE pairs, or else the default."""
    given = dict(zip(settings[::2], settings[1::2], strict=False))
    return given.get("MODEL.DEVICE", default_device())


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary host memory would first wait for all the work queued on the device."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
