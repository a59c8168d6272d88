"""The commands' results, for a person to read."""

import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from ..report.terminal import print_errors, print_results, print_table

__all__ = ["print_evaluation", "print_outcome", "print_predictions", "print_summary"]

_PROBLEMS_SHOWN = 30


def print_summary(summary: dict[str, Any]) -> None:
    split = (
        f", split {summary['split']} of {', '.join(summary['splits'])}" if summary["split"] else ""
    )
    sides = " x ".join(
        f"{x['min']:g}" if x["min"] == x["max"] else f"{x['min']:g}-{x['max']:g}"
        for x in summary["image_sizes"].values()
    )
    print(f"{summary['root']}: {summary['format'].upper()}{split}")
    print(
        f"{summary['total_images']} pictures of {sides} pixels, {summary['background_images']} of "
        f"them without a box; {summary['boxes']} boxes"
    )
    counts, sizes = ["images", "boxes", "difficult", "crowd"], ["min", "median", "max"]
    print_table(
        "Classes; a box's size is the side of a square of its area, in pixels",
        ["class", "pictures", *counts[1:], "smallest", "median", "largest"],
        (
            [name, *map(x.get, counts), *map(x["box_sizes"].get, sizes)]
            for name, x in summary["classes"].items()
        ),
    )
    if "new" in summary:
        keys = "images", "own_objects", "missing_objects", "missing_percent", "old_categories"
        print_table(
            f"If only {', '.join(summary['new'])} were labelled",
            [
                "difficult objects",
                "pictures",
                "labelled",
                "unlabelled",
                "unlabelled %",
                "of classes",
            ],
            [
                ["counted", *map(summary.get, keys)],
                ["left out", *map(summary["without_difficult"].get, keys)],
            ],
        )
    problems = summary["problems"]
    kinds = [f"{count} x {kind}" for kind, count in summary["problem_counts"].items()]
    print(f"\nProblems: {', '.join(kinds) or 'none'}")
    for problem in problems[:_PROBLEMS_SHOWN]:
        print("  {file}: {kind}: {detail}".format(**problem))
    if len(problems) > _PROBLEMS_SHOWN:
        print(f"  ... and {len(problems) - _PROBLEMS_SHOWN} more, which --json lists.")


def print_evaluation(results: dict[str, Any]) -> None:
    keys = "AP50", "AP50_all_point", "AP75", "AP"
    rows = [*results["per_class"].items(), ("mean", results)]
    print_table(
        f"AP in %, on {results['images']} pictures"
        + (f" of {results['split']}" if results["split"] else ""),
        ["class", "AP50", "AP50, all-point", "AP75", "AP50 to 95"],
        ([name, *map(row.get, keys)] for name, row in rows),
    )
    print_errors({"": results})


def print_predictions(entries: list[dict], threshold: float | None, out: str | None) -> None:
    lowest = 0.5 if threshold is None else threshold
    found = Counter(
        x["class"] for entry in entries for x in entry["detections"] if x["score"] >= lowest
    )
    title = f"Detections from score {lowest:g} in {len(entries)} pictures"
    print_table(title, ["class", "count"], found.most_common())
    print(f"\nThe drawn pictures and predictions.json are in {out}")


def print_outcome(results: dict[str, Any]) -> None:
    """Of `train` and `add`."""
    if results["steps"]:
        print_results([results])
    else:
        print("There were too few pictures to hold any out, so there is no AP.")
    if retention := results.get("retention"):
        seen = [(name, x) for name, x in retention["per_class"].items() if x["detections"]]
        print_table(
            f"Old detections that the new model keeps, in {retention['pictures']} unseen pictures",
            ["class", "kept, %", "of detections"],
            ([name, x["retention"], x["detections"]] for name, x in [*seen, ("all", retention)]),
        )
        if retention["unseen"]:
            text = (
                f"Nothing vouches for {', '.join(retention['unseen'])}: the old model finds none "
                "in these pictures. Pass --check with pictures that show them."
            )
            print("\n" + textwrap.fill(text, 100))
    folder = Path(results["file"]).parent
    print(
        f"\nThe model is in {folder}"
        + (f"; see {results['report']}" if "report" in results else "")
    )
    print(f"To use it with Detectron2 alone:\n\n{textwrap.indent(_usage(folder, results), '    ')}")


def _usage(folder: Path, results: dict[str, Any]) -> str:
    return f"""\
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.engine import DefaultPredictor

folder = {str(folder)!r}
cfg = get_cfg()
cfg.merge_from_file(f"{{folder}}/config.yaml")
cfg.MODEL.WEIGHTS = f"{{folder}}/model_final.pth"
cfg.MODEL.DEVICE = {results["device"]!r}
predictor = DefaultPredictor(cfg)
class_names = {results["class_names"]!r}
metadata = MetadataCatalog.get(cfg.DATASETS.TEST[0]).set(thing_classes=class_names)
"""
