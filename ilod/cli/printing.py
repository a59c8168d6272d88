"""The commands' results, for a person to read."""

import textwrap
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..commands.paper.published import ANCHORS, UNLABELLED
from ..report.terminal import (
    INTERVALS,
    ap_unit,
    print_errors,
    print_results,
    print_table,
    supported,
)

__all__ = [
    "print_analysis",
    "print_comparison",
    "print_evaluation",
    "print_outcome",
    "print_predictions",
    "print_summary",
]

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
        _print_unlabelled(summary)
    problems = summary["problems"]
    kinds = [f"{count} x {kind}" for kind, count in summary["problem_counts"].items()]
    print(f"\nProblems: {', '.join(kinds) or 'none'}")
    for problem in problems[:_PROBLEMS_SHOWN]:
        print("  {file}: {kind}: {detail}".format(**problem))
    if len(problems) > _PROBLEMS_SHOWN:
        print(f"  ... and {len(problems) - _PROBLEMS_SHOWN} more, which --json lists.")


def _print_unlabelled(summary: dict[str, Any]) -> None:
    keys = "images", "own_objects", "missing_objects", "missing_percent", "old_categories"
    rows = {"with difficult objects": summary, "without them": summary["without_difficult"]}
    if "estimated" in summary:
        rows["estimated by the model"] = summary["estimated"]
    is_voc_2007 = (summary["total_images"], len(summary["classes"])) == (5011, 20)
    if is_voc_2007 and (published := UNLABELLED.get(",".join(summary["new"]))):
        rows["the paper, section 6.5"] = published
    print_table(
        f"If only {', '.join(summary['new'])} were labelled",
        ["counted", "pictures", "labelled", "unlabelled", "unlabelled %", "of classes"],
        ([name, *(_exact(row.get(key)) for key in keys)] for name, row in rows.items()),
    )
    for title, counts in [
        ("Unlabelled", summary["missing_by_class"]),
        ("Estimated", summary.get("estimated", {}).get("per_class")),
    ]:
        if counts:
            listed = ", ".join(f"{name} {count}" for name, count in counts.items())
            print(textwrap.fill(f"{title}: {listed}", 100))


def _exact(value: Any, digits: int = 2) -> Any:
    """A fraction to more digits than a table gives it by default."""
    return Decimal(f"{value:.{digits}f}") if isinstance(value, float) else value


def print_analysis(results: dict[str, Any]) -> None:
    titles = {
        "anchors": "all",
        "positives_if_all_labelled": "positive, were the old classes labelled",
        "negatives_if_all_labelled": "negative, were the old classes labelled",
        "positives": "positive",
        "negatives": "negative",
        "negatives_on_old_objects": "negative only for want of old labels",
        "false_negatives": "false negatives: those that would be positive",
    }
    rate, images = "false_negative_percent", results["images"]
    rows = [
        [title, results[key], results[key] / images, *(x.get(key) for x in ANCHORS.values())]
        for key, title in titles.items()
    ]
    rates = [results[rate], results[rate], *(x[rate] for x in ANCHORS.values())]
    print_table(
        f"Anchors in {images} pictures labelled for {', '.join(results['new'])}, "
        "beside the one picture of the paper's Figure 3",
        ["anchors", "in all", "per picture", *(f"paper, {name} new" for name in ANCHORS)],
        [*rows, ["false-negative rate, % of negatives", *(_exact(x, 3) for x in rates)]],
    )
    print(
        f"\n{results['images_with_false_negatives']} pictures have false negatives. Of the "
        f"{results['sampled_negatives'] / images:.0f} negatives drawn from a picture, "
        f"{results['sampled_false_negatives'] / images:.3f} are false on average."
    )
    if recall := results.get("recall"):
        by_name = {f"{x} classes, {y}": recall[y][x] for x in ("old", "new") for y in recall}
        print_table(
            f"The RPN's recall in %, on {results['recall_images']} pictures",
            ["objects", *next(iter(by_name.values()))],
            ([name, *row.values()] for name, row in by_name.items()),
        )
    if "figure" in results:
        print(f"\n{results['figure']} shows the anchors of {results['picture']}")


def print_comparison(results: dict[str, Any]) -> None:
    for table in results["tables"]:
        proposals = f"; original_ilod with {table['proposals']}" if table["proposals"] else ""
        print_table(
            f"{table['recipe']} (AP: {ap_unit([table['ap_rule']])}){proposals}",
            ["figure", "ours", "published"],
            (list(map(_exact, row.values())) for row in table["rows"]),
        )
    print(f"\nEvery step's figures and their charts are in {results['report']}")


def print_evaluation(results: dict[str, Any]) -> None:
    titles = {
        "AP50": "AP50",
        "AP50_all_point": "AP50, all-point",
        "AP75": "AP75",
        "AP": "AP50 to 95",
    }
    keys, evidence = [key for key in titles if key in results], results["evidence"]
    rows = [
        [name, own["objects"], *(supported(results, key, name) for key in keys)]
        for name, own in evidence["per_class"].items()
    ]
    rows.append(["mean", evidence["all"]["objects"], *(supported(results, key) for key in keys)])
    print_table(
        f"AP ({ap_unit([results.get('ap_rule', 'voc')])}), on {results['images']} images"
        + (f" of {results['split']}" if results["split"] else "")
        + ("" if results["held_out"] else " that the model was TRAINED ON: not its accuracy"),
        ["class", "objects", *map(titles.__getitem__, keys)],
        rows,
    )
    print(INTERVALS)
    print_errors({"": results})
    if results.get("mask_AP50") is not None:
        print(f"\nMasks: AP50 {results['mask_AP50']:.1f}, AP50 to 95 {results['mask_AP']:.1f}")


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
        print("There were too few objects to hold any out, so there is no AP.")
    if retention := results.get("retention"):
        seen = [(name, x) for name, x in retention["per_class"].items() if x["detections"]]
        keys = "retention", "detections", "taken_over", "added"
        print_table(
            f"Retention, in {retention['pictures']} images kept out of the training",
            ["class", "retention, %", "old detections", "taken over", "added"],
            ([name, *map(x.get, keys)] for name, x in [*seen, ("all", retention)]),
        )
        print("Retention is kept / (old + added). Added: new detections in old-only images.")
        if retention["trial"]:
            print("It is a trial model's. To measure the saved one, pass --check with old images.")
        if "mask_iou" in retention:
            print(
                f"\nTheir masks have a mean IoU of {retention['mask_iou']:.3f} with the old ones."
            )
        if retention["unseen"]:
            text = (
                f"Nothing vouches for {', '.join(retention['unseen'])}: the old model finds none "
                "in these images. Pass --check with images that show them."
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
