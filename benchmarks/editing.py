#!/usr/bin/env python
"""Remove each of a model's classes in turn, and print what the other classes lose in AP50."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod
from benchmarks.subsets import Subset
from ilod.cli.guard import plain_errors


def ap_by_class(model: Path, data: Path) -> dict[str, float]:
    scores = ilod.evaluate(model, data)["per_class"]
    return {name: own["AP50"] for name, own in scores.items() if own["AP50"] is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder")
    parser.add_argument("data", type=Path, help="a dataset that is labelled for its classes")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=40, metavar="N", help="of each class")
    args = parser.parse_args()
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        names = ilod.Detector.open(args.model).class_names
        chosen = Subset.read(args.data, args.split).some_of_each(names, args.images)
        data = chosen.labelling(*names).write(Path(scratch, "data"))
        before = ap_by_class(args.model, data)
        print(f"{len(chosen.records)} images\n| Removed | Mean fall | Worst fall |\n|---|--:|---|")
        for index, name in enumerate(names):
            ilod.edit(args.model, edited := Path(scratch, str(index)), remove=[name])
            falls = {x: before[x] - ap for x, ap in ap_by_class(edited, data).items()}
            worst = max(falls, key=lambda x: falls[x])
            print(f"| {name} | {fmean(falls.values()):z.1f} | {falls[worst]:.1f} ({worst}) |")


if __name__ == "__main__":
    main()
