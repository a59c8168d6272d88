#!/usr/bin/env python
"""Check every GPU-only path against the plain one, then print the speed table.

It downloads nothing, and exits with 1 if a check fails. `--device cpu` rehearses it at a small
size, without the paths that need a GPU.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from detectron2.modeling import build_model
from detectron2.structures import pairwise_iou

from benchmarks import speed
from benchmarks.workload import Case, Workload, add_arguments, stock_copy
from ilod import register_method
from ilod.cli.guard import plain_errors
from ilod.data.pictures import resize
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.kernels import GPU_KERNELS, select_dtype, select_kernels
from ilod.kernels.checks import random_boxes, relative_error
from ilod.kernels.nms import plain_nms
from ilod.methods import METHODS, FasterILOD
from ilod.modeling.sampling import Samples, sample
from ilod.report.terminal import print_table

# A check's name, the error that it found, and the most that it allows.
Result = tuple[str, float, float]
PLAIN = {"ILOD.FAST_KERNELS": False, "ILOD.PRECISION": "fp32"}


@register_method("fixed_samples")
class FixedSamples(FasterILOD):
    """With the random draw taken out, two runs differ by their arithmetic alone."""

    capturable = True
    samples: ClassVar[Samples]

    def forward(self, student: Any, teacher: Any, samples: Any = None) -> dict[str, Tensor]:
        return super().forward(student, teacher, self.samples)


def check_kernels(device: torch.device) -> Iterator[Result]:
    kernels = select_kernels(device, select_dtype(device, "auto"))
    if device.type == "cuda":
        for name, (kernel, _) in GPU_KERNELS.items():
            yield f"{name} passes its own check", float(getattr(kernels, name) is not kernel), 0
    generator = torch.Generator().manual_seed(0)
    boxes = random_boxes(generator, 2, 12000, 300).round().to(device)
    groups = torch.zeros(2, 12000, dtype=torch.int64, device=device)
    found, expected = (form(boxes, groups, 0.5, 12000) for form in (kernels.nms, plain_nms))
    yield "NMS of 12,000 boxes", float((found != expected).sum()), 0
    picture = torch.randint(256, (3, 375, 500), dtype=torch.uint8, generator=generator)
    gap = resize(picture.to(device), (600, 800)).cpu().int() - resize(picture, (600, 800))
    yield "resizing, in grey levels", float(gap.abs().max()), 2


def check_training(workload: Workload, case: Case) -> Iterator[Result]:
    inputs = workload.batches(case, 1)[0]
    common = {"ILOD.METHOD": "fixed_samples", "ILOD.DISTILL.ROI_SAMPLES": 128}

    def train(values: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The first losses and gradients, and how far five steps at changing rates move weights."""
        cfg = workload.config(case, common | values)
        torch.manual_seed(0)
        model = build_model(cfg)
        if values is PLAIN:
            batch = model.collate(inputs)
            FixedSamples.samples = sample(model.runtime().outputs(batch)[0], batch.targets)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        start = torch.cat([weight.detach().flatten() for weight in weights])
        update = Update(model, optimizer := build_optimizer(cfg, model))
        losses = update(inputs).values[:4].clone()
        gradients = torch.cat([weight.grad.flatten() for weight in weights])
        for rate in 1e-5, 1e-4, 3e-5, 2e-4:
            for group in optimizer.param_groups:
                group["lr"] = rate
            update(inputs)
        return losses, gradients, torch.cat([x.detach().flatten() for x in weights]) - start

    expected = train(PLAIN)
    for precision, limits in ("fp32", (0.005, 0.02, 0.05)), ("auto", (0.03, 0.15, 0.15)):
        errors = map(relative_error, train({"ILOD.PRECISION": precision}), expected)
        for what, error, limit in zip(
            ("losses", "gradients", "weights"), errors, limits, strict=True
        ):
            yield f"{case.detector} {precision}: {what}", error, limit


def check_graphs(workload: Workload, case: Case) -> Iterator[Result]:
    """Each built-in method's step is recorded, waits for nothing, and draws new samples."""
    inputs = workload.batches(case, 1)[0]
    for name, method in METHODS.items():
        if method is not FixedSamples and method.capturable and not method.joint:
            cfg = workload.config(case, {"ILOD.METHOD": name, "SOLVER.BASE_LR": 0.0})
            model = build_model(cfg)
            update = Update(model, build_optimizer(cfg, model), 10.0)
            before = [update(inputs).values.clone() for _ in range(2)][-1]
            torch.cuda.set_sync_debug_mode("error")
            after = update(inputs).values
            torch.cuda.set_sync_debug_mode("default")
            replayer = model.runtime().replayer
            good = replayer and replayer.graphs and not torch.equal(before, after)
            yield f"{case.detector}: {name} replays as a graph", float(not good), 0


def check_detection(workload: Workload, case: Case) -> Iterator[Result]:
    """Of stock fp32 Detectron2's ten best detections in each picture, the share that we miss."""
    inputs = workload.batches(case, 1)[0]
    cfg = workload.config(case, {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})
    model = build_model(cfg).eval()
    with torch.no_grad():
        expected = stock_copy(cfg, detector_state(model)).eval()(inputs)
    found, hits = [model(inputs) for _ in range(3)][-1], []
    for ours, stock in zip(found, expected, strict=True):
        ours, stock = ours["instances"], stock["instances"][:10].to("cpu")
        alike = stock.pred_classes[:, None] == ours.pred_classes
        alike &= (stock.scores[:, None] - ours.scores).abs() < 0.1
        hits.append((alike & (pairwise_iou(stock.pred_boxes, ours.pred_boxes) > 0.5)).any(1))
    yield f"{case.detector}: detections", 1 - float(torch.cat(hits).float().mean()), 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    speed.add_peer_argument(parser)
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("Error: PyTorch finds no GPU. `--device cpu` rehearses the other checks.")
    size, regions = ((608, 800), 192) if on_gpu else ((192, 256), 32)
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        workload = Workload(args, Path(scratch), tuning=150 if on_gpu else 10)
        results = list(check_kernels(torch.device(args.device)))
        for detector in "fpn", "c4":
            results += check_training(workload, Case("train", detector, size, 2, regions))
            results += check_detection(workload, Case("detect", detector, size, 4, regions))
            if on_gpu:
                results += check_graphs(workload, Case("train", detector, size, 2, regions))
        rows = [
            (name, f"{x:.2g}", f"{most:g}", "ok" if x <= most else "FAILED")
            for name, x, most in results
        ]
        print_table("The fast paths beside the plain ones", ["check", "error", "limit", ""], rows)
        if on_gpu:
            speed.show(speed.measure(speed.GPU_CASES, workload, args.peer, 3), args.device)
    sys.exit(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    main()
