#!/usr/bin/env python
"""Time Faster ILOD's training step and detection beside stock Detectron2, in one process.

Both sides get the same weights, config and uint8 images on the host, under the same cuDNN and
TF32 settings. The peer runs at the best of fp32 and bf16, with and without channels-last.
"""

import argparse
import json
import math
import runpy
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from benchmarks.measure import Runner, milliseconds, side_by_side, warmed
from benchmarks.workload import Case, Workload, add_arguments, stock_copy
from ilod.checkpoint.weights import read_checkpoint
from ilod.cli.guard import plain_errors
from ilod.engine.checkpointer import detector_state
from ilod.engine.monitor import LossMonitor
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.errors import is_out_of_memory
from ilod.modeling.kernels import select_dtype
from ilod.report.terminal import print_table
from ilod.utils.console import say
from ilod.utils.devices import on_device

FULL = (800, 1067)
QUICK_CASES = [Case("train", "small", (224, 299), 4, 64)]
CPU_CASES = [
    Case("train", "c4", (384, 512), 1, 128),
    *QUICK_CASES,
    Case("detect", "c4", (384, 512), 1, 128),
    Case("detect", "small", (224, 299), 1, 150),
    Case("detect", "small", (224, 299), 4, 150),
]
GPU_CASES = [
    Case("train", "c4", FULL, 1, 512),
    Case("train", "c4", FULL, 8, 512),
    Case("train", "fpn", FULL, 8, 512),
    Case("detect", "c4", FULL, 1, 1000),
    Case("detect", "c4", FULL, 8, 1000),
]


def add_peer_argument(parser: argparse.ArgumentParser) -> None:
    """Add --peer: a Python file with the classes `StockStep` and `StockDetect`."""
    default = Path(__file__).with_name("stock_step.py")
    parser.add_argument("--peer", type=Path, default=default, help="the yardstick's Python file")


def ours(cfg: CfgNode, task: str) -> Runner:
    """Return a function that does with a batch what ilod's trainer or evaluation does."""
    model = build_model(cfg)
    if task == "detect":
        return model.eval()
    update, monitor, storage = (
        Update(model, build_optimizer(cfg, model)),
        LossMonitor(),
        EventStorage(),
    )
    return lambda batch: monitor.add(storage, update(batch))


def compare(case: Case, workload: Workload, peer: dict[str, Any], rounds: int) -> dict[str, Any]:
    """Time one case for ilod and for the peer at its best setting, and return a table row."""
    cfg, device = workload.config(case), workload.device
    calls = 4 if case.detector == "small" or device != "cpu" else 2
    batches = workload.batches(case, calls)
    states = [read_checkpoint(cfg.MODEL.WEIGHTS)["model"]]
    if case.task == "train":
        states.append(detector_state(build_model(cfg)))

    def stock(autocast: torch.dtype | None, channels_last: bool) -> Runner:
        kind = peer["StockStep" if case.task == "train" else "StockDetect"]
        return kind(*(stock_copy(cfg, state) for state in states), autocast, channels_last)

    def trial(setting: tuple) -> float:
        run = stock(*setting)
        try:
            run(batches[0])
        except torch.OutOfMemoryError:  # Another setting may fit.
            return math.inf
        return min(milliseconds(run, batches, calls) for _ in range(2))

    has_bf16 = select_dtype(torch.device(device), "auto") == torch.bfloat16
    best = min(product([None, torch.bfloat16] if has_bf16 else [None], [False, True]), key=trial)
    our_run, our_memory = warmed(partial(ours, cfg, case.task), batches, device)
    peer_run, peer_memory = warmed(partial(stock, *best), batches, device)
    our_time, peer_time = side_by_side([our_run, peer_run], batches, 2 * calls, rounds)
    return {
        "case": str(case),
        "ours_ms": round(our_time / case.batch, 2),
        "peer_ms": round(peer_time / case.batch, 2),
        "ratio": round(peer_time / our_time, 2),
        "ours_peak_mb": round(our_memory),
        "peer_peak_mb": round(peer_memory),
        "peer_setting": ("bf16" if best[0] else "fp32") + (", channels-last" if best[1] else ""),
    }


def measure(cases: list[Case], workload: Workload, peer: Path, rounds: int) -> list[dict[str, Any]]:
    """Return the rows of `compare` for the cases that fit in memory."""
    torch.backends.cudnn.benchmark = True
    classes, rows = runpy.run_path(str(peer)), []
    for case in cases:
        say(f"Timing {case}")
        try:
            rows.append(compare(case, workload, classes, rounds))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            say(f"Skipping {case}: ilod and the peer together do not fit in the GPU's memory.")
    return rows


def show(rows: list[dict[str, Any]], device: str) -> None:
    """Print the rows as a table."""
    if not rows:
        return
    name = (
        f"{torch.get_num_threads()} CPU threads"
        if device == "cpu"
        else torch.cuda.get_device_name(device)
    )
    cells = ((row | {"ratio": f"{row['ratio']:.2f}x"}).values() for row in rows)
    print_table(f"Milliseconds per image, on {name}", list(rows[0]), map(list, cells))


def main() -> None:
    """Run the cases that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add_peer_argument(parser)
    parser.add_argument("--quick", action="store_true", help="only the small detector's training")
    parser.add_argument("--only", default="", help="only the cases whose name contains this")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    cases = QUICK_CASES if args.quick else CPU_CASES if args.device == "cpu" else GPU_CASES
    if not (cases := [case for case in cases if args.only in str(case)]):
        parser.error(f"no case has {args.only!r} in its name")
    device = on_device(torch.device(args.device))
    with plain_errors(), device, tempfile.TemporaryDirectory() as scratch:
        workload = Workload(args, Path(scratch), tuning=25 if args.quick else 150)
        rows = measure(cases, workload, args.peer, rounds=3 if args.quick else 5)
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        show(rows, args.device)


if __name__ == "__main__":
    main()
