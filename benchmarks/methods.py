#!/usr/bin/env python
"""Time a training step of each method beside Faster ILOD's, on the same batches."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from detectron2.modeling import build_model

from benchmarks.measure import Runner, side_by_side, warmed
from benchmarks.speed import CPU_CASES, GPU_CASES
from benchmarks.workload import OLD, Case, Workload, add_arguments
from ilod.cli.guard import plain_errors
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.methods.prototypes import collect_prototypes
from ilod.methods.rehearsal import Rehearsal
from ilod.methods.survey import Survey
from ilod.report.terminal import print_table

METHODS = ["faster_ilod", "completion", "mma", "finetune"]


def step(workload: Workload, case: Case, method: str) -> Runner:
    cfg = workload.config(case, {"ILOD.METHOD": method})
    model = build_model(cfg)
    if method == "completion":  # As from a teacher whose folder has prototypes.
        batches = workload.batches(case, 32, 0, OLD)  # A prototype needs several objects.
        found = collect_prototypes(model, batches, None)
        assert found is not None
        model.method.rehearsal = rehearsal = Rehearsal(found)
        rehearsal.adapt(Survey(model, workload.batches(case, 2)), model.runtime().teacher)
    return Update(model, build_optimizer(cfg, model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args()
    rows = []
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        workload = Workload(args, Path(scratch), tuning=50)
        for case in CPU_CASES if args.device == "cpu" else GPU_CASES:
            if case.task == "train":
                batches = workload.batches(case, 3)
                builds = (partial(step, workload, case, method) for method in METHODS)
                steps = [warmed(build, batches, args.device)[0] for build in builds]
                times = side_by_side(steps, batches, len(batches), rounds=3)
                rows.append([str(case), *(f"{time / times[0]:.2f}x" for time in times)])
    print_table("The time of a step, over Faster ILOD's", ["case", *METHODS], rows)


if __name__ == "__main__":
    main()
