#!/usr/bin/env python
"""Kill a two-step protocol at random moments, and check that each resume ends as if it had not.

Every third kill comes while a checkpoint is being written. It runs on a CPU, where training is
deterministic, and exits with 1 if any resume fails or ends with other weights.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from ilod.cli.guard import plain_errors
from ilod.commands.demo.scenes import draw_scenes
from ilod.commands.run import run_and_report
from ilod.config.loading import SHIPPED, load_config
from ilod.utils.console import setup_logging

SETTINGS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 4,
    "INPUT.MIN_SIZE_TRAIN": [48, 64],
    "INPUT.MIN_SIZE_TEST": 64,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 9,
    "SOLVER.CHECKPOINT_PERIOD": 3,
    "ILOD.PROTOCOL.INCREMENTS": [3, 2],
}


def _protocol(scenes: Path, out: Path) -> None:
    setup_logging(quiet=True)
    settings = SETTINGS | {"ILOD.PROTOCOL.DATASET": str(scenes), "OUTPUT_DIR": str(out)}
    pairs = [x for pair in settings.items() for x in pair]
    with plain_errors():
        run_and_report(load_config(SHIPPED / "recipes/small.yaml", pairs), resume=True)


def attempt(scenes: Path, out: Path, should_kill: Callable[[float], bool]) -> int | None:
    """Run the protocol in a process until it ends or is to be killed, and give its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["ilod.commands.run", "torch._dynamo", "torch.utils.tensorboard"]
    )
    process = context.Process(target=_protocol, args=(scenes, out))
    process.start()
    start = time.monotonic()
    while process.is_alive() and not should_kill(time.monotonic() - start):
        time.sleep(0.002)
    process.kill()
    process.join()
    return process.exitcode


def _is_due(out: Path, moment: float, in_a_save: bool, now: float) -> bool:
    return now > moment and (not in_a_save or any(out.glob("*/.ilod-unfinished*.pth")))


def same_weights(first: Path, second: Path) -> bool:
    a, b = (torch.load(folder / "step1/model_final.pth")["model"] for folder in (first, second))
    return all(torch.equal(a[key], b[key]) for key in a)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    chance, failures = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        scenes, whole = Path(scratch, "scenes"), Path(scratch, "whole")
        draw_scenes(scenes, {"trainval": 16, "test": 4})
        if attempt(scenes, whole, lambda _: False):
            sys.exit("The uninterrupted run failed.")
        written = [path.stat().st_mtime for path in whole.rglob("*")]
        duration = max(written) - min(written)
        kills = 0
        while kills < args.kills:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                out, moment = Path(folder), chance.random() * duration
                if attempt(scenes, out, partial(_is_due, out, moment, kills % 3 == 0)) == 0:
                    continue  # It finished first.
                mid_save = ", mid-save" * any(out.glob("*/.ilod-unfinished*"))
                good = attempt(scenes, out, lambda _: False) == 0 and same_weights(out, whole)
            kills, failures = kills + 1, failures + (not good)
            outcome = "same weights" if good else "FAILED"
            print(f"{kills}: killed after {moment:.2f} s{mid_save}: {outcome}", flush=True)
    if failures:
        sys.exit(f"{failures} of {args.kills} resumes failed.")


if __name__ == "__main__":
    main()
