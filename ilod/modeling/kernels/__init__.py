"""The three operations that have a fast and a plain form, and the choice between the forms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from ...utils.devices import on_device
from . import checks
from .conv import Geometry, fused_conv_relu, plain_conv_relu
from .fallback import Fallback
from .nms import fast_nms, plain_nms
from .roi_align import Pooling, fast_roi_align, plain_roi_align
from .triton_tools import locate_triton_tools

__all__ = ["Geometry", "Kernels", "Pooling", "has_bf16", "select_dtype", "select_kernels"]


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
        return isinstance(self.nms, Fallback) and self.nms.failure is None

    def describe(self) -> str:
        """Say which fast kernels are in use, and why any has been given up."""
        return ", ".join(
            f"plain {x.name} ({x.failure})" if x.failure else f"fast {x.name}"
            for x in (self.conv_relu, self.roi_align, self.nms)
            if isinstance(x, Fallback)
        )


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16, and does not merely emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def select_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the type of activations for an ILOD.PRECISION: "auto", "bf16" or "fp32"."""
    reduced = has_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if reduced else torch.float32


@cache
def select_kernels(device: torch.device, dtype: torch.dtype, fast: bool = True) -> Kernels:
    """Choose the kernels for a device. On a GPU, each fast one must first pass a check there.

    Args:
        device: where they will run.
        dtype: the type of activations.
        fast: ILOD.FAST_KERNELS. If False, all are the plain forms.
    """
    if not fast or device.type not in ("cpu", "cuda"):
        return Kernels(dtype)
    roi_align = Fallback("RoIAlign", fast_roi_align, plain_roi_align)
    roi_align.fast = partial(fast_roi_align, on_gradient_failure=roi_align.give_up)
    nms = Fallback("NMS", fast_nms, plain_nms)
    if device.type == "cpu":  # oneDNN's fused convolutions are no faster than the plain ones.
        return Kernels(dtype, roi_align=roi_align, nms=nms)

    locate_triton_tools()
    conv_relu = Fallback("convolution", checks.at_each_shape(fused_conv_relu), plain_conv_relu)
    no_autocast = torch.autocast(device.type, enabled=False)
    with on_device(device), torch.inference_mode(False), torch.enable_grad(), no_autocast:
        for kernel, check in [
            (conv_relu, checks.check_conv_relu),
            (roi_align, checks.check_roi_align),
            (nms, checks.check_nms),
        ]:
            try:
                check(kernel.fast, device, dtype)
            except Exception as error:
                kernel.give_up(error)
    return Kernels(dtype, conv_relu, roi_align, nms)
