#!/usr/bin/env python
"""Time the trainer, from JPEG files and with all its hooks, beside the bare step.

The bare step gets the very same batches, ready in memory. Rows with ten times the images, with
80 classes and with no cache show whether time and memory per image stay flat.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measure import milliseconds, warmed
from benchmarks.speed import QUICK_CASES, ours
from benchmarks.workload import ALL, Case, Workload, add_arguments
from ilod import IncrementalTrainer
from ilod.cli.guard import plain_errors
from ilod.data.catalog import register
from ilod.engine.hooks import ProgressHook
from ilod.report.terminal import print_table
from ilod.utils.console import setup_logging

WARM_UP = 10


class _Timed(IncrementalTrainer):
    """Times the iterations between the warm-up and the final save."""

    def before_step(self) -> None:
        if self.iter == WARM_UP:
            self.seconds = -time.perf_counter()
        elif self.iter == self.max_iter - 1:
            self.seconds += time.perf_counter()
        super().before_step()


def measure(
    workload: Workload, case: Case, iterations: int, images: int, classes: int, cache: float
) -> dict[str, Any]:
    records = [workload.records[i % len(workload.records)] for i in range(images)]
    register("benchmark", lambda: records, list(map(str, range(classes))))
    values = {
        "DATASETS.TRAIN": ("benchmark",),
        "SOLVER.MAX_ITER": WARM_UP + iterations + 1,
        "SOLVER.CHECKPOINT_PERIOD": 10**6,
        "ILOD.CACHE_GB": cache,
        "OUTPUT_DIR": tempfile.mkdtemp(dir=workload.scratch),
    }
    cfg = workload.config(case, values)
    trainer = _Timed(cfg)
    trainer.register_hooks([ProgressHook(f"{images} images, {classes} classes")])
    trainer.train()
    batches = list(islice(trainer.build_train_loader(cfg), WARM_UP, WARM_UP + iterations))
    run, memory = warmed(lambda: ours(cfg, "train"), batches[:8], workload.device)
    bare, whole = milliseconds(run, batches, iterations), trainer.seconds * 1000 / iterations
    return {
        "images": images,
        "classes": classes,
        "cache_mb": round(trainer.data_loader.store.used / 2**20),
        "step_peak_mb": round(memory),
        "bare_ms": round(bare / case.batch, 2),
        "trainer_ms": round(whole / case.batch, 2),
        "share_percent": round(100 * bare / whole, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    case = QUICK_CASES[0] if args.device == "cpu" else Case("train", "c4", (600, 800), 8, 192)
    settings = [(100, ALL, 4.0), (1000, ALL, 4.0), (1000, ALL, 0.0), (100, 80, 4.0)]
    setup_logging()
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        workload = Workload(args, Path(scratch), tuning=50)
        rows = [measure(workload, case, args.iterations, *setting) for setting in settings]
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        print_table(f"{case}; ms per image", list(rows[0]), (list(x.values()) for x in rows))


if __name__ == "__main__":
    main()
