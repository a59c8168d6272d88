"""The three operations that have a fast and a plain form, and the choice between the forms."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from . import checks
from .conv import Geometry, fused_conv_relu, plain_conv_relu
from .nms import fast_nms, plain_nms
from .roi_align import Pooling, fast_roi_align, plain_roi_align

__all__ = ["Geometry", "Kernels", "Pooling", "select_dtype", "select_kernels", "verified"]

logger = logging.getLogger(__name__)

# What a GPU may run, and the check that each must first pass there.
GPU_KERNELS: dict[str, tuple[Callable, Callable]] = {
    "conv_relu": (fused_conv_relu, checks.check_conv_relu),
    "roi_align": (fast_roi_align, checks.check_roi_align),
    "nms": (fast_nms, checks.check_nms),
}


@dataclass(frozen=True)
class Kernels:
    """How to compute: the type of activations, and one form of each operation."""

    dtype: torch.dtype = torch.float32
    conv_relu: Callable[..., Tensor] = plain_conv_relu
    roi_align: Callable[..., Tensor] = plain_roi_align
    nms: Callable[..., Tensor] = plain_nms

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold these kernels: the plain NMS waits for the device."""
        return self.nms is not plain_nms


def select_dtype(device: torch.device, precision: str) -> torch.dtype:
    """The type for an ILOD.PRECISION: "auto" is bf16 where the hardware computes in it."""
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@cache
def select_kernels(device: torch.device, dtype: torch.dtype, fast: bool = True) -> Kernels:
    if fast and device.type == "cuda":
        with torch.cuda.device(device):
            return verified(GPU_KERNELS, device, dtype)
    if fast and device.type == "cpu":  # oneDNN's fused convolutions are no faster than the plain.
        return Kernels(dtype, roi_align=fast_roi_align, nms=fast_nms)
    return Kernels(dtype)


def verified(
    candidates: dict[str, tuple[Callable, Callable]], device: torch.device, dtype: torch.dtype
) -> Kernels:
    """The candidates that run and agree with their plain forms; the plain forms of the others."""
    kernels = Kernels(dtype)
    for name, (kernel, check) in candidates.items():
        try:
            no_autocast = torch.autocast(device.type, enabled=False)
            with torch.inference_mode(False), torch.enable_grad(), no_autocast:
                check(kernel, device, dtype)
        except Exception as error:  # Triton may be missing, and its compiler raises many types.
            logger.warning("Using the plain %s, as the fast one failed its check: %s", name, error)
        else:
            kernels = replace(kernels, **{name: kernel})  # type: ignore[arg-type]
    return kernels
