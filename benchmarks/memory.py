#!/usr/bin/env python
"""Show that memory stays flat: over 2,000 iterations, and over a protocol of ten steps.

It prints the process's resident memory and, on a GPU, what PyTorch has reserved. Linux only.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from detectron2.engine.hooks import CallbackHook

from benchmarks.faults import SETTINGS
from ilod import IncrementalTrainer
from ilod.cli.guard import plain_errors
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.experiment.plan import plan
from ilod.utils.console import setup_logging
from ilod.utils.devices import default_device


def report(when: str) -> None:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    print(
        f"{when}: {resident >> 20} MB resident, {torch.cuda.memory_reserved() >> 20} MB on the GPU"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="voc_2007", help="a dataset of VOC's 20 classes")
    parser.add_argument("--iterations", type=int, default=2000)
    args = parser.parse_args()
    setup_logging(quiet=True)
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        settings = SETTINGS | {
            "MODEL.DEVICE": default_device(),
            "MODEL.BACKBONE.FREEZE_AT": 5,
            "SOLVER.CHECKPOINT_PERIOD": 500,
            "ILOD.PROTOCOL.DATASET": args.data,
            "ILOD.PROTOCOL.INCREMENTS": [2] * 10,
            "OUTPUT_DIR": scratch,
        }
        pairs = [x for pair in settings.items() for x in pair]
        trainings = plan(load_config(SHIPPED / "recipes/small.yaml", pairs))
        for training in trainings:
            training.train()
            training.evaluate(training.cfg.DATASETS.TEST[0])
            report(training.title)

        longer = {
            "SOLVER.MAX_ITER": args.iterations,
            "ILOD.SOLVER.EPOCHS": 0.0,
            "DATASETS.TEST": (),
        }
        trainer = IncrementalTrainer(
            changed(trainings[-1].cfg, longer | {"OUTPUT_DIR": f"{scratch}/long"})
        )

        def every_tenth(trainer: IncrementalTrainer) -> None:
            if (trainer.iter + 1) % max(args.iterations // 10, 1) == 0:
                report(f"Iteration {trainer.iter + 1}")

        trainer.register_hooks([CallbackHook(after_step=every_tenth)])
        trainer.train()


if __name__ == "__main__":
    main()
