"""The first lines of a training's log: how it computes, and why."""

from typing import Any

import torch

from ..modeling.kernels import has_bf16
from .update import obstacle_to_graphs

__all__ = ["describe_computation"]


def describe_computation(model: Any) -> list[str]:
    """Say which device, precision, kernels and CUDA graphs an `IncrementalRCNN` will train with."""
    device, kernels = model.device, model.runtime().student.kernels
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = f"{card.name} with {card.total_memory / 2**30:.0f} GB"
    else:
        why = "as MODEL.DEVICE says" if torch.cuda.is_available() else "as PyTorch finds no GPU"
        hardware = f"{torch.get_num_threads()} threads, {why}"
    if model.precision != "auto":
        cause = "ILOD.PRECISION says"
    else:
        cause = "the device computes in it" if has_bf16(device) else "the device has no bf16"
    obstacle = obstacle_to_graphs(model)
    graphs = f"none, as {obstacle}" if obstacle else "wherever a trial shows that they are faster"
    return [
        f"Device: {device}, {hardware}.",
        f"Precision: {'fp32' if kernels.dtype == torch.float32 else 'bf16'}, as {cause}.",
        f"Kernels: {kernels.describe() or 'the plain ones, as ILOD.FAST_KERNELS is False'}.",
        f"CUDA graphs: {graphs}.",
    ]
