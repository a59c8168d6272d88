import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from ilod.modeling import kernels
from ilod.modeling.kernels import checks
from ilod.modeling.kernels.conv import fused_conv_relu
from ilod.modeling.kernels.nms import plain_nms
from ilod.modeling.kernels.roi_align import Pooling, fast_roi_align

CPU = torch.device("cpu")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@quick
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 300),
    keep=st.integers(1, 300),
    threshold=st.sampled_from([0.0, 0.3, 0.7]),
)
def test_nms_equals_torchvision(seed, count, keep, threshold):
    generator = torch.Generator().manual_seed(seed)
    boxes = checks.random_boxes(generator, 2, count, 40).round()
    groups = torch.randint(3, (2, count), generator=generator)
    groups[1, seed % (count + 1) :] = -1
    for image, kept in enumerate(plain_nms(boxes, groups, threshold, keep)):
        real = groups[image] >= 0
        scores = -torch.arange(float(real.sum()))
        expected = torchvision.ops.batched_nms(
            boxes[image, real], scores, groups[image, real], threshold
        )
        assert kept.tolist() == [*expected.tolist(), *[-1] * keep][:keep]


@quick
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    pooling=st.builds(
        Pooling,
        st.integers(1, 14),
        st.just(0.25),
        st.integers(0, 3),
        st.booleans(),
        st.integers(1, 2),
    ),
)
def test_roi_align_equals_torchvision(seed, shape, pooling):
    generator = torch.Generator().manual_seed(seed)
    maps = [torch.randn(2, 3, *shape, generator=generator).requires_grad_() for _ in range(2)]
    boxes = checks.random_boxes(generator, 2, 5, 70) - 20
    boxes[0, 0] = 0
    levels = torch.randint(2, (2, 5), generator=generator)
    expected = torch.cat(
        [
            torchvision.ops.roi_align(
                maps[level][image : image + 1], [box[None]], pooling.size,
                0.25 / 2**level, pooling.sampling_ratio, pooling.aligned,
            )
            for image in range(2)
            for box, level in zip(boxes[image], levels[image].tolist(), strict=True)
        ]
    )[..., :: pooling.step, :: pooling.step]  # fmt: skip
    found = fast_roi_align(maps, boxes, levels, pooling)
    direction = torch.randn(found.shape, generator=generator)
    results = [
        [y, *torch.autograd.grad(y, maps, direction, materialize_grads=True)]
        for y in (found, expected)
    ]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def test_the_fused_convolutions_derivative(monkeypatch):
    """cuDNN's two calls are stood in for by what they are documented to compute."""

    def relu(x, weight, bias, *geometry):
        return F.conv2d(x, weight, bias, *geometry).relu()

    def add_relu(x, weight, residual, alpha, bias, *geometry):
        return (F.conv2d(x, weight, bias, *geometry) + alpha * residual).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_relu", relu)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setitem(checks.TOLERANCE, torch.float32, 1e-5)
    checks.check_conv_relu(fused_conv_relu, CPU, torch.float32)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)]
)
def test_only_a_gpu_that_has_bf16_uses_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert kernels.select_dtype(torch.device("cuda"), "auto") == dtype


@pytest.mark.parametrize("interpret", ["1", "0"], ids=["interpreted", "compiled"])
def test_triton_kernels(interpret):
    """Triton chooses between the two when it is imported, so each needs a process."""
    pytest.importorskip("triton")
    script = Path(__file__).with_name("triton_without_gpu.py")
    environment = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": str(script.parents[3])}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
