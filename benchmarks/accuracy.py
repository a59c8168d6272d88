#!/usr/bin/env python
"""Run methods x protocols x seeds, and write the results as JSON and as a Markdown table.

Run it again after an interruption: finished steps are skipped, and an unfinished one resumes.
All methods, and all protocols that begin with the same classes, share a base model for each seed.
"""

import argparse
import hashlib
import sys
from itertools import product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from detectron2.config import CfgNode

from ilod.cli.guard import plain_errors
from ilod.commands.run import run_and_report
from ilod.config.keys import changed
from ilod.config.loading import load_config
from ilod.experiment.plan import plan
from ilod.experiment.provenance import training_inputs
from ilod.methods import get_method
from ilod.report.series import estimate
from ilod.report.tables import cell
from ilod.utils.console import say, setup_logging
from ilod.utils.files import write_json, write_text

PROTOCOLS = ["15+5", "10+10", "15+1x5", "10+2x5", "5+5x3", "19+1"]
METHODS = ["finetune", "faster_ilod", "mma", "completion", "joint"]
METRICS = {
    "old": "AP50_old",
    "new": "AP50_new",
    "all": "AP50",
    "all, all-point": "AP50_all_point",
    "forgetting": "forgetting",
}
START, END = "<!-- accuracy: {} -->", "<!-- end -->"


def configure(file: str, method: str, seed: int, out: Path, settings: list[str]) -> CfgNode:
    cfg = load_config(file, [*settings, "ILOD.METHOD", method, "SEED", seed])
    cfg.OUTPUT_DIR = str(out / Path(file).stem / "seed{seed}" / "{method}")
    trainings = plan(cfg)
    inputs = training_inputs(trainings[0].cfg, trainings[0].class_names, base=True)
    kind = hashlib.sha256(repr(sorted(inputs.items())).encode()).hexdigest()[:8]
    values: dict[str, Any] = {
        "ILOD.BASE_DIR": str(out / "bases" / f"{len(trainings[0].class_names)}-{kind}")
    }
    if get_method(method).joint:  # Only its last step is in the table, and that needs no other.
        values["ILOD.STEP"] = len(trainings) - 1
    return changed(cfg, values)


def summarize(last_steps: dict[tuple[str, str], dict[int, dict]]) -> list[dict[str, Any]]:
    """Each protocol and method's mean and sample standard deviation over its seeds."""
    rows = []
    for (protocol, method), by_seed in last_steps.items():
        row: dict[str, Any] = {"protocol": protocol, "method": method, "seeds": list(by_seed)}
        for key in *METRICS.values(), "AP50_all_point_old", "AP50_all_point_new":
            value = estimate(step.get(key) for step in by_seed.values())
            row[key] = value and value._asdict() | {"text": str(value)}
        rows.append(row)
    return rows


def as_markdown(rows: list[dict[str, Any]]) -> str:
    header = ["Protocol", "Method", *map(str.capitalize, METRICS), "Seeds"]
    lines = [header, ["---"] * 2 + ["--:"] * (len(header) - 2)]
    for row in rows:
        figures = [cell(row[key] and row[key]["text"]) for key in METRICS.values()]
        lines.append([row["protocol"], f"`{row['method']}`", *figures, str(len(row["seeds"]))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def put_table(page: Path, name: str, table: str) -> None:
    """Replace the page's table of this name, or add it at the end."""
    text, start = page.read_text("utf-8") if page.exists() else "", START.format(name)
    before, _, rest = text.partition(start)
    after = rest.partition(END)[2] or "\n"
    write_text(page, f"{before}{start}\n{table}\n{END}{after}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    voc = [f"configs/voc/{name}.yaml" for name in PROTOCOLS]
    option(
        "--configs", nargs="+", default=voc, metavar="FILE", help="default: the six VOC protocols"
    )
    option(
        "--methods", nargs="+", default=METHODS, metavar="M", help="outside ones need ILOD.IMPORTS"
    )
    option("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    option("--name", default="voc", help="of the table, and of its folder under --out")
    option("--out", type=Path, default=Path("output/accuracy"), metavar="DIR")
    option("--page", type=Path, default=Path("docs/accuracy.md"), help="where the table goes")
    option("--set", nargs="+", default=[], metavar="KEY VALUE", help="config keys to change")
    args = parser.parse_args(argv)
    setup_logging()
    out = args.out / args.name
    with plain_errors():
        jobs = [
            (Path(file).stem, configure(file, method, seed, out, args.set))
            for seed, file, method in product(args.seeds, args.configs, args.methods)
        ]
        last_steps: dict[tuple[str, str], dict[int, dict]] = {}
        for protocol, cfg in jobs:
            say(f"{protocol}, {cfg.ILOD.METHOD}, seed {cfg.SEED}")
            results = run_and_report(cfg, resume=True)
            last_steps.setdefault((protocol, cfg.ILOD.METHOD), {})[cfg.SEED] = results["steps"][-1]
            write_json(out / "accuracy.json", summarize(last_steps))
        table = as_markdown(summarize(last_steps))
        put_table(args.page, args.name, table)
    print(table)


if __name__ == "__main__":
    main()
