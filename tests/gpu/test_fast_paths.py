"""Each path that only a GPU takes, against its plain form: on a real GPU and on a simulated one.

A real GPU runs whole ResNet-50 detectors at 608x800, and the simulation tiny ones.
"""

from typing import ClassVar

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import pairwise_iou

import architectures
import tiny
from gpu_runs import CUDA, EAGER, TALL, batches, detect, train
from ilod import Method, register_method
from ilod.data import load_dataset
from ilod.data.loaders import DetectionLoader, TrainLoader
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.methods import METHODS, FasterILOD
from ilod.modeling.graphs import Replayer
from ilod.modeling.kernels import select_dtype, select_kernels
from ilod.modeling.kernels.checks import random_boxes, relative_error
from ilod.modeling.kernels.nms import plain_nms
from ilod.modeling.sampling import Samples, sample

PLAIN = {"ILOD.FAST_KERNELS": False, "ILOD.PRECISION": "fp32"}
FULL_SIZE = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 256,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 64,
    "MODEL.FPN.OUT_CHANNELS": 256,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 1024,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 192,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 6000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 192,
    "INPUT.MIN_SIZE_TRAIN": (608,),
    "INPUT.MIN_SIZE_TEST": 608,
    "INPUT.MAX_SIZE_TRAIN": 800,
    "INPUT.MAX_SIZE_TEST": 800,
}


def sized(card):
    """Config values and a batch that fills its canvas, of the size that suits the card."""
    if card == "real":
        return CUDA | FULL_SIZE, tiny.batch([(608, 800)] * 2)
    return CUDA, tiny.batch([(96, 128)] * 2)


def assert_same_training(card, found, expected):
    """A real GPU's atomic additions round differently from run to run."""
    tolerance = {"rtol": 0.05, "atol": 0.02} if card == "real" else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_every_fast_kernel_passes_its_check(card, precision):
    device = torch.device("cuda", 0)
    kernels = select_kernels(device, select_dtype(device, precision))
    assert kernels.describe() == "fast convolution, fast RoIAlign, fast NMS"


def test_nms_keeps_the_same_of_many_boxes(card):
    count, device = 12000 if card == "real" else 1000, torch.device("cuda", 0)
    boxes = random_boxes(torch.Generator().manual_seed(0), 2, count, 300).round().to(device)
    groups = torch.zeros(2, count, dtype=torch.int64, device=device)
    forms = select_kernels(device, torch.float32).nms, plain_nms
    assert torch.equal(*(form(boxes, groups, 0.5, count) for form in forms))


@pytest.mark.parametrize("loader", [TrainLoader, DetectionLoader])
def test_the_loaders_give_the_cpus_images(card, scenes, loader):
    records, found = load_dataset(scenes, "test").records, []
    for device in "cuda", "cpu":
        values = {"MODEL.DEVICE": device, "INPUT.MIN_SIZE_TRAIN": (50, 300)}
        cfg = tiny.config("c4", values | {"INPUT.MAX_SIZE_TRAIN": 400})
        # A training's second pass over the six images comes from the cache.
        items = [x for _, batch in zip(range(8), loader(cfg, records), strict=False) for x in batch]
        assert {item["image"].device.type for item in items} == {device}
        found.append([x["image"].cpu().int() for x in sorted(items, key=lambda x: x["file_name"])])
    torch.testing.assert_close(*found, atol=2, rtol=0)


@register_method("fixed_samples")
class FixedSamples(FasterILOD):
    """With the random draw taken out, two runs differ by their arithmetic alone."""

    capturable = True
    samples: ClassVar[Samples]

    def forward(self, student, teacher, samples=None):
        return super().forward(student, teacher, self.samples)


@pytest.mark.parametrize("kind", ["fpn", "c4"])
def test_fast_training_follows_plain_fp32_training(card, tmp_path, kind, monkeypatch):
    values, inputs = sized(card)
    values = values | {"ILOD.METHOD": "fixed_samples", "ILOD.DISTILL.ROI_SAMPLES": 12}

    def run(own):
        """The first losses and gradients, and how far four iterations move the weights."""
        model = tiny.student(tmp_path, kind, values | own)
        if own is PLAIN:
            batch = model.collate(inputs)
            drawn = sample(model.runtime().outputs(batch)[0], batch.targets)
            monkeypatch.setattr(FixedSamples, "samples", drawn, raising=False)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        start = torch.cat([weight.detach().flatten() for weight in weights])
        update = Update(model, optimizer := build_optimizer(tiny.config(), model), 5.0)
        losses = update(inputs).values[:4].clone()
        gradients = torch.cat([weight.grad.flatten() for weight in weights])
        for rate in 1e-4, 1e-3, 3e-4:
            for group in optimizer.param_groups:
                group["lr"] = rate
            update(inputs)
        return losses, gradients, torch.cat([x.detach().flatten() for x in weights]) - start

    expected = run(PLAIN)
    for precision, limits in ("fp32", (0.005, 0.05, 0.05)), ("auto", (0.03, 0.2, 0.2)):
        errors = list(map(relative_error, run({"ILOD.PRECISION": precision}), expected))
        assert all(x <= most for x, most in zip(errors, limits, strict=True)), (precision, errors)


@pytest.mark.parametrize("kind", ["fpn", "c4"])
def test_detections_are_those_of_stock_detectron2(card, tmp_path, kind):
    values, inputs = sized(card)
    values = values | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0, "MODEL.ROI_HEADS.NUM_CLASSES": 5}
    model = tiny.student(tmp_path, kind, values | {"MODEL.ROI_HEADS.NUM_CLASSES": 3}).eval()
    stock = GeneralizedRCNN(tiny.config(kind, values)).eval()
    stock.load_state_dict(detector_state(model))
    with torch.no_grad():
        expected = stock.cuda()(inputs)
    found, hits = [model(inputs) for _ in range(4)][-1], []
    assert model.runtime().replayer.graphs
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours["instances"], theirs["instances"][:10].to("cpu")
        alike = theirs.pred_classes[:, None] == ours.pred_classes
        alike &= (theirs.scores[:, None] - ours.scores).abs() < 0.05
        hits.append((alike & (pairwise_iou(theirs.pred_boxes, ours.pred_boxes) > 0.9)).any(1))
    assert torch.cat(hits).float().mean() >= 0.85


BUILT_IN = [name for name, x in METHODS.items() if x.__module__.startswith("ilod.") and not x.joint]


@pytest.mark.parametrize("method", BUILT_IN)
def test_replayed_training_equals_eager_training(card, tmp_path, method):
    name = "fast r-cnn" if method == "original_ilod" else "agnostic boxes"
    inputs = [architectures.inputs(seed=seed) for seed in range(4)]
    expected = train(architectures.student(tmp_path, name, method, CUDA | EAGER), inputs)
    model = architectures.student(tmp_path, name, method, CUDA)
    assert_same_training(card, train(model, inputs), expected)
    assert len(model.runtime().replayer.graphs) == 1


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_every_architecture_trains_and_detects_as_graphs(card, tmp_path, name):
    inputs = [architectures.inputs(seed=seed) for seed in range(3)]
    model = architectures.student(tmp_path, name, "completion", CUDA)
    assert train(model, inputs)[0].isfinite().all()
    found = detect(model, inputs[:1] * 3)
    torch.testing.assert_close(found[-2:], found[:2])
    for training in True, False:
        replayer = model._runtimes[training].replayer
        assert replayer is None if name == "own backbone" else len(replayer.graphs) == 1


def rmsprop(cfg, model):
    return torch.optim.RMSprop([x for x in model.parameters() if x.requires_grad], 1e-5)


@pytest.mark.parametrize("make_optimizer", [build_optimizer, rmsprop])
def test_graphs_of_two_shapes_take_turns(card, tmp_path, make_optimizer):
    """AdamW steps inside the graphs, and a user's optimizer outside."""
    inputs = [batch for pair in zip(batches(4), batches(4, TALL), strict=True) for batch in pair]
    adamw = {"ILOD.SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 1e-5}
    expected = train(tiny.student(tmp_path, "fpn", CUDA | EAGER), inputs, adamw, make_optimizer)
    model = tiny.student(tmp_path, "fpn", CUDA)
    assert_same_training(card, train(model, inputs, adamw, make_optimizer), expected)
    assert len(model.runtime().replayer.graphs) == 2


def test_a_replay_waits_for_nothing_and_draws_new_samples(card, tmp_path):
    model, inputs = tiny.student(tmp_path, "c4", CUDA), tiny.batch()
    update = Update(model, build_optimizer(tiny.config("c4", {"SOLVER.BASE_LR": 0.0}), model), 5.0)
    before = [update(inputs).values.clone() for _ in range(3)][-1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        after = update(inputs).values
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.runtime().replayer.graphs
    assert not torch.equal(before, after)


@register_method("ramp")
class Ramp(FasterILOD):
    calls = 0

    def losses(self, step):
        self.calls += 1
        ramp = torch.full((), float(self.calls), device=step.labels.device)
        return super().losses(step) | {"loss_ramp": ramp}


def test_an_outside_method_is_not_captured_unless_it_asks(card, tmp_path):
    assert not Ramp.capturable
    assert not Method.capturable
    losses, _ = train(tiny.student(tmp_path, "c4", CUDA | {"ILOD.METHOD": "ramp"}), batches())
    assert losses[:, -3].tolist() == [1, 2, 3, 4]


def test_endless_shapes_do_not_make_endless_graphs(card):
    replayer = Replayer()
    for length in range(1, 150):
        for value in 1, 2, 3, 4:
            ones = torch.full((length,), value, device="cuda")
            assert replayer(lambda x: (x + 1 - 1).sum(), [ones]) == length * value
    assert len(replayer.graphs) == Replayer.MAX_GRAPHS


def test_the_process_survives_a_capture_that_cuda_rejects(card, request):
    def function(x):
        noise = torch.rand_like(x)
        return x + noise * (float(x.sum()) if torch.cuda.is_current_stream_capturing() else 0)

    replayer, stream, x = Replayer(), torch.cuda.current_stream(), torch.ones(3, device="cuda")
    assert [replayer(function, [x]).tolist() for _ in range(4)] == [[1, 1, 1]] * 4
    assert not replayer.graphs
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    later = Replayer()
    assert len({float(later(lambda y: torch.rand_like(y).sum(), [x])) for _ in range(5)}) == 5
    assert later.graphs
    if card == "simulated":
        assert "stream is capturing" in request.node.simulation.violations.pop()
