"""`ilod paper`: run the experiments of a table or figure, and set them beside the published."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from detectron2.config import CfgNode

from ...config.loading import SHIPPED, load_config
from ...experiment.plan import plan
from ...report.page import write_report
from ...utils.console import say
from ...utils.files import write_json
from ...utils.ownership import OwnFiles
from ..run import run_and_report
from .published import EXPERIMENTS, NO_FEATURE, Experiment

__all__ = ["compare", "reproduce"]


def reproduce(name: str, out: Path, settings: Sequence[str] = ()) -> dict[str, Any]:
    """Run the experiments of a table or figure. Finished steps are skipped, and others resumed.

    Args:
        name: a key of `EXPERIMENTS`.
        out: the folder for the runs, and for NAME.json and NAME.html.
        settings: config keys and values in turn.

    Returns:
        Under "tables", what `compare` gives for each experiment, and the path of the "report".
    """
    experiments = EXPERIMENTS[name]
    jobs = [{x: _configure(one, x, out, settings) for x in one.methods} for one in experiments]
    for cfg in (cfg for configs in jobs for cfg in configs.values()):
        plan(cfg)  # Mistakes in any config show before the first one trains.
    tables, files = [], []
    for experiment, configs in zip(experiments, jobs, strict=True):
        steps = {}
        for method, cfg in configs.items():
            say(f"{experiment.config}, {method}")
            results = run_and_report(cfg, resume=True)
            steps[method] = results["steps"]
            files.append(Path(results["file"]))
        recipe = " ".join([f"configs/paper/{experiment.config}.yaml", *settings])
        tables.append({"recipe": recipe} | compare(experiment, steps))
    outputs = OwnFiles()
    report = write_report(files, outputs.free_name(out / f"{name}.html"))[0]
    with outputs.writing(outputs.free_name(out / f"{name}.json")) as file:
        write_json(file, tables)
    return {"tables": tables, "report": str(report)}


def _configure(experiment: Experiment, method: str, out: Path, settings: Sequence[str]) -> CfgNode:
    is_ablation = method == NO_FEATURE
    file = SHIPPED / f"paper/{experiment.config}{'_no_feature' * is_ablation}.yaml"
    cfg = load_config(file, settings if is_ablation else [*settings, "ILOD.METHOD", method])
    for node, key in (cfg, "OUTPUT_DIR"), (cfg.ILOD, "BASE_DIR"):
        node[key] = node[key].replace("output/paper", str(out), 1)
    return cfg


def compare(experiment: Experiment, steps: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Set our scores beside the published ones.

    Args:
        experiment: what the paper ran, and its figures.
        steps: the "steps" of each method's results.

    Returns:
        The "ap_rule", any "proposals" source, and "rows" of "figure", "ours" and "published".
    """
    last = {method: rows[-1] for method, rows in steps.items()}
    rule = next(iter(last.values())).get("ap_rule", "voc")
    metrics = ["AP50_old", "AP50_new", "AP50", *(["AP"] if rule == "coco" else [])]
    rows = [
        (f"{method}: {metric}", row.get(metric), experiment.scores.get((method, metric)))
        for method, row in last.items()
        for metric in metrics
    ]
    for (better, other, metric), published in experiment.gains.items():
        pairs = zip(steps[better], steps[other], strict=True)
        gains = [ours[metric] - theirs[metric] for ours, theirs in pairs if ours["step"]]
        figure = f"{better} minus {other}: {metric}" + ", mean over steps" * (len(gains) > 1)
        rows.append((figure, fmean(gains) if gains else None, published))
    return {
        "ap_rule": rule,
        "proposals": last.get("original_ilod", {}).get("proposals"),
        "rows": [dict(zip(("figure", "ours", "published"), row, strict=True)) for row in rows],
    }
