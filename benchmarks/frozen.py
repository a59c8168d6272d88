#!/usr/bin/env python
"""Reproduce the frozen detector's results on VOC 2007: six protocols, joint training, few images.

Only each run's last step is scored. Run it again after an interruption, or several times at once
with different --runs: finished steps are skipped, and the bases are shared.
"""

import argparse
import random
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.accuracy import configure
from ilod.cli.guard import plain_errors
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED
from ilod.data.catalog import get_records, register
from ilod.experiment.plan import plan
from ilod.experiment.training import Training
from ilod.utils.console import setup_logging

PROTOCOLS = ["19+1", "15+5", "10+10", "5+5x3", "10+2x5", "15+1x5"]
SHOTS = {"5-shot": 5, "10-shot": 10}  # 15+5, from this many images of each new class.
RUNS = [*PROTOCOLS, *SHOTS, "joint"]
METHODS = ["completion", "faster_ilod", "finetune"]


def with_few_images(training: Training, shots: int, draw: int) -> Training:
    """Return a step that trains on `shots` of its images for each class that it has boxes of."""
    name = training.cfg.DATASETS.TRAIN[0]
    records = sorted(get_records(name, True), key=lambda x: x["image_id"])
    chosen: dict[str, dict] = {}
    for index, class_name in enumerate(training.class_names):
        own = [x for x in records if any(box["category_id"] == index for box in x["annotations"])]
        random.Random(f"{class_name} {draw}").shuffle(own)
        chosen |= {record["image_id"]: record for record in own[:shots]}
    register(subset := f"{name}_{shots}_{draw}", lambda: [*chosen.values()], training.class_names)
    values = {
        "DATASETS.TRAIN": (subset,),
        "OUTPUT_DIR": f"{training.cfg.OUTPUT_DIR}_{shots}-shot_{draw}",
    }
    return replace(training, cfg=changed(training.cfg, values))


def final_scores(run: str, method: str, args: argparse.Namespace) -> dict[str, Any]:
    """Train what one cell of the table needs, and score its last step."""
    file = SHIPPED / "frozen" / f"{run if run in PROTOCOLS else '15+5'}.yaml"
    trainings = plan(configure(str(file), method, args.seed, args.out, args.set))
    if run in SHOTS:
        trainings[-1] = with_few_images(trainings[-1], SHOTS[run], args.draw)
    for training in trainings[-1:] if method == "joint" else trainings:
        training.train(resume=True)
    return trainings[-1].evaluate(trainings[-1].cfg.DATASETS.TEST[0])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--runs", nargs="+", default=RUNS, choices=RUNS)
    option("--methods", nargs="+", default=METHODS, metavar="M")
    option("--seed", type=int, default=0)
    option("--draw", type=int, default=0, help="the seed that chooses the few images")
    option("--out", type=Path, default=Path("output/accuracy/frozen"), metavar="DIR")
    option("--set", nargs="+", default=[], metavar="KEY VALUE", help="config keys to change")
    args = parser.parse_args(argv)
    setup_logging()
    print("| Protocol | Method | Old | New | All | All, all-point |\n|---|---|--:|--:|--:|--:|")
    with plain_errors():
        for run in args.runs:
            for method in ["joint"] if run == "joint" else args.methods:
                scores = final_scores(run, method, args)
                keys = "AP50_old", "AP50_new", "AP50", "AP50_all_point"
                figures = " | ".join(f"{scores[key]:.1f}" for key in keys)
                print(f"| {run} | `{method}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
