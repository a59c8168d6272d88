"""Run the Triton kernels in the interpreter or, without TRITON_INTERPRET, compile them for GPUs."""

import os

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ilod.modeling.kernels import checks, nms_triton, roi_align, roi_align_triton
from ilod.modeling.kernels.nms import plain_nms

CPU = torch.device("cpu")


def interpret():
    checks.check_nms(nms_triton.nms, CPU, torch.float32)
    # Each box of a chain suppresses only the next, which takes as many sweeps as there are boxes.
    left = torch.arange(300.0) * 2
    chain = torch.stack([left, left * 0, left + 10, left * 0 + 10], 1)[None]
    groups = torch.zeros(1, 300, dtype=torch.int64)
    assert nms_triton.nms(chain, groups, 0.5, 200).tolist() == [[*range(0, 300, 2), *[-1] * 50]]
    assert torch.equal(
        nms_triton.nms(chain, groups - 1, 0.5, 5), plain_nms(chain, groups - 1, 0.5, 5)
    )

    roi_align._backend = lambda _: roi_align_triton
    checks.TOLERANCE[torch.float32] = 1e-5
    checks.check_roi_align(roi_align.fast_roi_align, CPU, torch.float32)
    # More channels and bins than one block holds; boxes that are empty, outside and too large.
    maps = [torch.randn(1, 130, 11, 19, requires_grad=True)]
    boxes = torch.tensor(
        [[[0.0, 0, 0, 0], [-90, -90, -40, -40], [-30, -20, 400, 200], [9, 9, 200, 99]]]
    )
    inputs = (
        maps,
        boxes,
        torch.zeros(1, 4, dtype=torch.int64),
        roi_align.Pooling(14, 1 / 16, 0, True),
    )
    results = [form(*inputs) for form in (roi_align.fast_roi_align, roi_align.plain_roi_align)]
    direction = torch.randn_like(results[0])
    found, expected = ([y, *torch.autograd.grad(y, maps, direction)] for y in results)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def build(kernel, types, constants, capability, **options):
    signature = {
        name: types.get(name, "constexpr" if name in constants else "i32")
        for name in kernel.arg_names
    }
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, options)
    assert compiled.metadata.shared <= 64 * 1024  # The least that a supported GPU has.


def compile_all():
    for capability, dtype in (75, "*fp32"), (90, "*bf16"):
        types = {
            "boxes": "*fp32",
            "groups": "*i64",
            "real": "*i32",
            "kept": "*i64",
            "threshold": "fp32",
        }
        build(
            nms_triton._walk,
            types,
            {"BLOCK": nms_triton.BLOCK, "SPAN": nms_triton.SPAN},
            capability,
            num_warps=nms_triton.WARPS,
        )
        types = {"cells": dtype, "bins": dtype, "grid": "*fp32", "levels": "*i64"}
        for side, step, block in (7, 1, 64), (4, 2, 16):
            shape = {"SIDE": side, "STEP": step, "BLOCK": block}
            shape |= {"TILE": roi_align_triton.TILE, "CHANNELS": roi_align_triton.CHANNELS}
            build(roi_align_triton._pool, types, shape, capability)
            build(roi_align_triton._spread, types, shape | {"REGIONS": 1024}, capability)


if __name__ == "__main__":
    interpret() if os.environ["TRITON_INTERPRET"] == "1" else compile_all()
