"""Speed is never the reason that a run fails: what goes wrong on a GPU changes no result."""

import logging

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_model

import tiny
from architectures import FLAT
from gpu_runs import CUDA, EAGER, TALL, batches, detect, train
from ilod import InputError, register_method
from ilod.config.keys import changed
from ilod.data.loaders import TrainLoader
from ilod.data.readers.load import load_dataset
from ilod.methods import FasterILOD
from ilod.modeling import kernels
from ilod.modeling.kernels import roi_align_cpu
from ilod.modeling.kernels.checks import relative_error
from ilod.modeling.kernels.conv import plain_conv_relu
from ilod.modeling.kernels.nms import plain_nms
from ilod.modeling.kernels.roi_align import fast_roi_align

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def lines(caplog, monkeypatch):
    """The lines that ilod has logged at some level."""
    monkeypatch.setattr(logging.getLogger("ilod"), "propagate", True)
    caplog.set_level(logging.INFO, "ilod")
    return lambda level=logging.WARNING: [
        x.getMessage() for x in caplog.records if x.levelno == level and x.name.startswith("ilod")
    ]


def student(folder, values=(), kind="fpn18"):
    return tiny.student(folder, kind, CUDA | dict(values))


@register_method("reads_a_loss")
class ReadsALoss(FasterILOD):
    """Breaks its promise, always or only where no warm-up can see it."""

    capturable = True
    only_in_a_capture = False

    def losses(self, step):
        losses = super().losses(step)
        if torch.cuda.is_current_stream_capturing() or not self.only_in_a_capture:
            float(losses["loss_cls"].detach())
        return losses


def test_anchors_are_not_copied_from_the_host(simulate, tmp_path):
    with simulate() as gpu:
        model = student(tmp_path)
        train(model, batches())
        detect(model, batches())
    assert (gpu.captures, gpu.replays) == (2, 4)


def test_a_step_that_waits_for_the_device_is_never_captured(simulate, tmp_path, lines):
    with simulate() as gpu:
        train(student(tmp_path, {"ILOD.METHOD": "reads_a_loss"}), batches())
    assert gpu.captures == 0
    assert sum("waits for the GPU" in line for line in lines(logging.INFO)) == 1


def test_a_failed_capture_changes_no_result(simulate, tmp_path, lines, monkeypatch):
    monkeypatch.setattr(ReadsALoss, "only_in_a_capture", True)
    method = {"ILOD.METHOD": "reads_a_loss"}
    with simulate() as gpu:
        expected = train(student(tmp_path, method | EAGER), batches())
        earlier = student(tmp_path)
        train(earlier, batches(3))
        found = train(student(tmp_path, method), batches())
        assert "not permitted when stream is capturing" in gpu.violations.pop()
        assert torch.cuda.current_stream() is gpu.default_streams[0]
        torch.cuda.empty_cache()

        train(earlier, batches(2))  # Its graph knew the generator as it was.
        train(student(tmp_path), batches(3))
        assert gpu.captures == 2
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(lines()) == 1
    assert "\n" not in lines()[0]
    assert "not permitted when stream is capturing" in lines()[0]


def test_no_graph_where_the_device_is_the_bottleneck(simulate, tmp_path, lines):
    with simulate() as gpu:
        gpu.kernel_time = 2.0
        train(student(tmp_path), batches())
    assert gpu.captures == 0
    assert sum("keeps the GPU busy" in line for line in lines(logging.INFO)) == 1


def test_no_graph_where_its_memory_would_be_missed(simulate, tmp_path, lines):
    with simulate() as gpu:
        model, allocator = student(tmp_path), gpu.allocators[0]

        def squeeze(iteration):
            if iteration == 2:
                allocator.capacity = allocator.reserved

        train(model, batches(), between=squeeze)
    assert (gpu.captures, lines()) == (0, [])
    assert sum("memory" in line for line in lines(logging.INFO)) == 1


def test_out_of_memory_drops_the_graphs_and_goes_on(simulate, tmp_path, lines):
    inputs = batches(3) + batches(2, TALL) + batches(2)
    with simulate() as gpu:
        expected = train(student(tmp_path, EAGER), inputs)
        model, allocator = student(tmp_path), gpu.allocators[0]

        def squeeze(iteration):  # A new shape must run beside the pool.
            if iteration == 3:
                torch.cuda.empty_cache()
                allocator.capacity = allocator.reserved

        found = train(model, inputs, between=squeeze)
        assert (gpu.captures, len(gpu.graphs)) == (1, 0)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert lines() == ["The GPU ran out of memory, so its CUDA graphs are dropped."]


def fail_above(monkeypatch, images):
    """Make a convolution of more than so many images run out of memory."""
    convolution = torch.cudnn_convolution_relu

    def limited(x, *rest):
        if len(x) > images and x.shape[-1] > 11:  # Not in the kernel's own check.
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return convolution(x, *rest)

    monkeypatch.setattr(torch, "cudnn_convolution_relu", limited)


def test_detection_halves_its_batch_once_and_for_all(simulate, tmp_path, lines):
    inputs = [tiny.batch([(96, 128), (60, 70), (50, 90)] * 2, [0] * 6, seed=x) for x in (0, 1)]
    with simulate(), pytest.MonkeyPatch.context() as patch:
        expected = detect(student(tmp_path), inputs)
        fail_above(patch, 2)
        found = detect(student(tmp_path), inputs)
        assert [line.split(", so ")[1] for line in lines()] == [
            "it detects in batches of 3.",
            "it detects in batches of 1.",
        ]
        fail_above(patch, 0)
        with pytest.raises(torch.OutOfMemoryError):
            detect(student(tmp_path), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_cached_images_give_way_to_the_step(simulate, tmp_path, scenes, lines):
    with simulate() as gpu:
        model, allocator = student(tmp_path, EAGER), gpu.allocators[0]
        loader = TrainLoader(tiny.config("fpn18", CUDA), load_dataset(scenes, "trainval").records)
        stream = iter(loader)
        inputs = [next(stream), next(stream) * 12]

        def squeeze(iteration):
            if iteration == 1:
                loader.store.cache[-1] = torch.empty(2**29, dtype=torch.uint8, device="cuda")
                allocator.capacity = allocator.reserved

        train(model, inputs, between=squeeze)
        next(stream)  # Those that were ordered from the cache are decoded after all.
        assert not loader.store.cache
    assert lines() == ["The GPU ran out of memory, so its cache of images is dropped."]


def broken(function, how):
    """`function`, as long as its first argument is as small as in a kernel's own check."""

    def call(x, *rest):
        if x.numel() > 15_000 and how == "raises":
            raise RuntimeError("no engine was found for this shape\nand more lines")
        return function(x, *rest) * (2 if x.numel() > 15_000 else 1)

    return call


@pytest.mark.expects_fallback
@pytest.mark.parametrize(
    ("owner", "name", "how"),
    [
        (torch, "cudnn_convolution_relu", "raises"),
        (torch, "cudnn_convolution_add_relu", "is wrong"),
        (roi_align_cpu, "pool", "raises"),
        (roi_align_cpu, "spread", "raises"),
    ],
)
def test_a_kernel_that_fails_at_a_real_shape_gives_way(simulate, tmp_path, lines, owner, name, how):
    values = {"MODEL.FPN.OUT_CHANNELS": 32}
    with simulate():
        expected = train(student(tmp_path, values | {"ILOD.FAST_KERNELS": False}), batches(3))
    with simulate(), pytest.MonkeyPatch.context() as patch:
        original = getattr(owner, name)
        failing = broken(lambda *x: 0 if (y := original(*x)) is None else y, how)
        patch.setattr(owner, name, failing)
        found = train(student(tmp_path, values), batches(3))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert len(lines()) == 1
    assert lines()[0].startswith("Using the plain ")
    assert "\n" not in lines()[0]


@pytest.mark.parametrize("switch", ["ILOD.CUDA_GRAPHS", "ILOD.FAST_KERNELS"])
def test_either_switch_turns_graphs_off(simulate, tmp_path, switch):
    with simulate() as gpu:
        model = student(tmp_path, {switch: False})
        train(model, batches(3))
        detect(model, batches(3))
    assert gpu.captures == 0


def test_the_second_device_does_all_the_work(simulate, tmp_path, scenes):
    second = {"MODEL.DEVICE": "cuda:1"}
    with simulate() as gpu:
        model = student(tmp_path, second)
        cfg = tiny.config("fpn18", CUDA | second)
        batch = next(iter(TrainLoader(cfg, load_dataset(scenes, "trainval").records)))
        train(model, [batch] * 3)
        sum(model(batch).values()).backward()  # As any other trainer does.
        detect(model, [batch] * 3)
        assert gpu.current == 0
    assert (gpu.captures, gpu.allocators[0].peak_reserved) == (2, 0)


def test_a_device_that_is_not_there_is_refused(simulate, tmp_path):
    with simulate(), pytest.raises(InputError, match=r"cuda:2, but PyTorch finds 2 GPUs"):
        student(tmp_path, {"MODEL.DEVICE": "cuda:2"})


@BACKBONE_REGISTRY.register()
class Reshaping(Backbone):
    """Like much users' code, it takes its input to be contiguous."""

    def __init__(self, cfg, input_shape):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 24, 16, 16)

    def forward(self, x):
        x = self.conv(x)
        return {"res4": x.view(len(x), -1).tanh().view_as(x)}

    def output_shape(self):
        return {"res4": ShapeSpec(channels=24, stride=16)}


DEFORMABLE = {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, True, False, False]}


@pytest.mark.parametrize(
    "values",
    [
        DEFORMABLE,
        DEFORMABLE | {"MODEL.RESNETS.DEFORM_MODULATED": True},
        FLAT | {"MODEL.BACKBONE.NAME": "Reshaping"},
    ],
    ids=["deformable", "modulated", "own module"],
)
def test_modules_that_assume_a_layout_get_stock_gradients(simulate, tmp_path, values):
    cfg = tiny.config("c4", CUDA | values | {"ILOD.METHOD": "finetune"})
    stock = tiny.stock(cfg)
    for name, weight in stock.named_parameters():
        if "conv2_offset" in name:
            torch.nn.init.normal_(weight, 0, 0.1)
    torch.save({"model": stock.state_dict()}, tmp_path / "model.pth")
    with simulate():
        ours = build_model(changed(cfg, {"MODEL.WEIGHTS": str(tmp_path / "model.pth")}))
        stock, images = stock.cuda(), tiny.batch(classes=(0, 3))
        outputs, _ = ours.runtime().outputs(ours.collate(images))
        pixels = stock.preprocess_image(images).tensor
        for features in outputs.features, stock.backbone(pixels.contiguous()):
            features["res4"].square().mean().backward()
        pairs = zip(ours.backbone.named_parameters(), stock.backbone.parameters(), strict=True)
        for (name, x), y in pairs:
            assert not x.requires_grad or relative_error(x.grad, y.grad) < 1e-3, name


def test_training_deformable_convolutions_on_a_cpu_is_refused(tmp_path):
    with pytest.raises(InputError, match="only on a GPU"):
        tiny.student(tmp_path, "c4", DEFORMABLE)(tiny.batch())


def wrong_gradient(x, weight, *rest):
    return plain_conv_relu(x, 2 * weight - weight.detach(), *rest)


def no_triton(*_):
    raise ModuleNotFoundError("No module named 'triton'")


@pytest.mark.expects_fallback
@pytest.mark.parametrize(
    ("name", "function", "kernel"),
    [
        ("conv_relu", "fused_conv_relu", wrong_gradient),
        ("roi_align", "fast_roi_align", lambda x, y, *rest, **_: fast_roi_align(x, y + 1, *rest)),
        ("roi_align", "fast_roi_align", lambda *args, **_: fast_roi_align(*args) * torch.nan),
        ("nms", "fast_nms", lambda boxes, groups, *rest: plain_nms(boxes, groups * 0, *rest)),
        ("nms", "fast_nms", no_triton),
    ],
)
def test_a_kernel_that_fails_its_check_is_not_used(simulate, monkeypatch, name, function, kernel):
    monkeypatch.setattr(kernels, function, kernel)
    with simulate():
        chosen = kernels.select_kernels(torch.device("cuda:0"), torch.bfloat16)
    failed = [x for x in ("conv_relu", "roi_align", "nms") if getattr(chosen, x).failure]
    assert failed == [name]
    assert chosen.capturable == (name != "nms")
    assert getattr(chosen, name).failure in chosen.describe()
