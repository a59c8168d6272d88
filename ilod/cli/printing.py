"""The commands' results, for a person to read."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..commands.paper.published import ANCHORS, UNLABELLED
from ..experiment.results import Results, Scores
from ..report import confusion, tables
from ..report.terminal import print_table
from ..utils.files import listing

__all__ = [
    "print_analysis",
    "print_comparison",
    "print_edit",
    "print_evaluation",
    "print_model",
    "print_outcome",
    "print_predictions",
    "print_summary",
]

_PROBLEMS_SHOWN = 30
_CONFUSIONS_SHOWN = 8


def print_summary(summary: dict[str, Any]) -> None:
    """Print what `inspect_dataset` returns."""
    split = f", split {summary['split']} of {', '.join(summary['splits'])}"
    sides = " x ".join(
        f"{x['min']:g}" if x["min"] == x["max"] else f"{x['min']:g}-{x['max']:g}"
        for x in summary["image_sizes"].values()
    )
    print(f"{summary['root']}: {summary['format'].upper()}{split if summary['split'] else ''}")
    print(
        f"{summary['total_images']} images of {sides} pixels, {summary['background_images']} of "
        f"them without a box; {summary['boxes']} boxes"
    )
    counts, sizes = ["images", "boxes", "difficult", "crowd"], ["min", "median", "max"]
    print_table(
        "Classes; a box's size is the side of a square of its area, in pixels",
        ["class", "images", *counts[1:], "smallest", "median", "largest"],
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
        ["counted", "images", "labelled", "unlabelled", "unlabelled %", "of classes"],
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
    """Format a float to more digits than a table gives it by default."""
    return f"{value:.{digits}f}" if isinstance(value, float) else value


def print_analysis(results: dict[str, Any]) -> None:
    """Print what `analyze` returns, beside the counts of the paper's Figure 3."""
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
        f"Anchors in {images} images labelled for {', '.join(results['new'])}, "
        "beside the one image of the paper's Figure 3",
        ["anchors", "in all", "per image", *(f"paper, {name} new" for name in ANCHORS)],
        [*rows, ["false-negative rate, % of negatives", *(_exact(x, 3) for x in rates)]],
    )
    print(
        f"\n{results['images_with_false_negatives']} images have false negatives. Of the "
        f"{results['sampled_negatives'] / images:.0f} negatives drawn from an image, "
        f"{results['sampled_false_negatives'] / images:.3f} are false on average."
    )
    if recall := results.get("recall"):
        by_name = {f"{x} classes, {y}": recall[y][x] for x in ("old", "new") for y in recall}
        print_table(
            f"The RPN's recall in %, on {results['recall_images']} images",
            ["objects", *next(iter(by_name.values()))],
            ([name, *row.values()] for name, row in by_name.items()),
        )
    if "figure" in results:
        print(f"\n{results['figure']} shows the anchors of {results['picture']}")


def print_comparison(results: dict[str, Any]) -> None:
    """Print what `reproduce` returns: our scores beside the published ones."""
    for table in results["tables"]:
        proposals = f"; original_ilod with {table['proposals']}" if table["proposals"] else ""
        print_table(
            f"{table['recipe']} (AP: {tables.ap_unit(table['ap_rule'])}){proposals}",
            ["figure", "ours", "published"],
            (list(map(_exact, row.values())) for row in table["rows"]),
        )
    print(f"\nEvery step's figures and their charts are in {results['report']}")


def print_evaluation(results: dict[str, Any]) -> None:
    """Print what `ilod.evaluate` returns."""
    scores, where = Scores.model_validate(results), f"on {results['images']} images"
    if results["split"]:
        where += f" of {results['split']}"
    if not results["held_out"]:
        where += " that the model was TRAINED ON: not its accuracy"
    print_table(*tables.metric_table(scores, where))
    print_table(*tables.precision_table(scores))
    print_table(*tables.error_table([tables.ScoredModel("", [scores])]))
    if scores.confusion and (pairs := confusion.commonest(scores.confusion)):
        title = "The commonest wrong classes, at those thresholds; --json has the whole matrix"
        print_table(title, ["true class", "detected as", "objects"], pairs[:_CONFUSIONS_SHOWN])
    if scores.mask_AP50 is not None:
        print(f"\nMasks: AP50 {scores.mask_AP50:.1f}, AP50 to 95 {scores.mask_AP:.1f}")


def print_model(summary: dict[str, Any]) -> None:
    """Print what `ilod.inspect` returns for a model."""
    steps, classes = summary["steps"], summary["classes"]
    print(f"{summary['model']}: {len(classes)} classes, from {_counted(len(steps), 'step')}")
    columns = {"step": "learnt in step", "threshold": "threshold", "AP50": "AP50"}
    columns |= {
        "forgetting": "below its best",
        "objects": "objects",
        "scored_at_step": "scored in step",
    }
    keys = [key for key in columns if any(x[key] is not None for x in classes.values())]
    formats = {"threshold": tables.threshold_cell, "forgetting": lambda x: x and max(x, 0.0)}
    print_table(
        "Classes, with their latest validation scores" if "AP50" in keys else "Classes",
        ["class", "index", *(columns[key] for key in keys)],
        (
            [name, x["index"], *(formats.get(key, tables.cell)(x[key]) for key in keys)]
            for name, x in classes.items()
        ),
    )
    rows = []
    for index, step in enumerate(steps):
        added = ", ".join(step["new_classes"]) or "none"
        rows.append([index, step["method"], step.get("iterations", ""), textwrap.fill(added, 60)])
        rows += [["", "edit", "", textwrap.fill(_edit_text(x), 60)] for x in step.get("edits", ())]
    print_table("History", ["step", "method", "iterations", "classes"], rows)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _edit_text(edit: dict[str, Any]) -> str:
    parts = [f"removed {', '.join(edit['removed'])}"] if edit["removed"] else []
    parts += [f"merged {', '.join(members)} as {name}" for name, members in edit["merged"].items()]
    parts += [f"renamed {old} to {new}" for old, new in edit["renamed"].items()]
    return "; ".join(parts)


def print_edit(results: dict[str, Any]) -> None:
    """Print what `ilod.edit` returns: how the classes' indices and names change."""
    moves = results["moves"]
    rows = [
        [
            x["name"],
            x["index"],
            *((x["new_index"], x["new_name"]) if x["new_name"] else ("", "(removed)")),
        ]
        for x in moves
        if (x["index"], x["name"]) != (x["new_index"], x["new_name"])
    ]
    if rows:
        print_table("The classes that change", ["class", "index", "new index", "new name"], rows)
    print(f"\nUnchanged in index and name: {len(moves) - len(rows)} of {len(moves)} classes.")
    if len(results["class_names"]) < len(moves):
        print("A look-alike of a removed or merged class may lose some AP; `ilod eval` shows it.")
    print(f"The model is in {results['folder']}")


def print_predictions(
    entries: Iterable[dict[str, Any]], min_score: float, out: str | None, format: str, as_json: bool
) -> int:
    """Print the entries of `ilod predict` as JSON while they come, or else count their detections.

    Args:
        entries: one for each image and video frame. None is kept in memory.
        min_score: the lowest score that is counted.
        out: the folder that was written.
        format: what was written there.
        as_json: whether to print the entries themselves.

    Returns:
        The number of files that could not be read.
    """
    counts: Counter[str] = Counter()
    images = failed = 0
    with listing(sys.stdout.write if as_json else lambda _: None, ensure_ascii=True) as add:
        for entry in entries:
            if as_json:
                add(entry)
            images, failed = images + ("error" not in entry), failed + ("error" in entry)
            counts.update(x["class"] for x in entry["detections"] if x["score"] >= min_score)
    if not as_json:
        title = f"Detections from score {min_score:g}" if min_score else "Detections"
        print_table(f"{title} in {images} images", ["class", "count"], counts.most_common())
        if format == "json":
            print(f"\nThe drawn images and predictions.json are in {out}")
        else:
            print(f"\nThe {format.upper()} dataset is in {out}. Correct it, then `ilod add` it.")
    return failed


def print_outcome(results: dict[str, Any]) -> None:
    """Print the verdict of `ilod.train` or `ilod.add`, its scores, and how to use the model."""
    for heading, text in results["verdict"].items():
        line = f"{heading + ':':10}{text}"  # A command is not wrapped, so that it can be copied.
        print(line if "ilod " in text else textwrap.fill(line, 100, subsequent_indent=" " * 10))
    if (table := tables.outcome_table(Results.model_validate(results))).rows:
        print_table(*table)
    folder = Path(results["file"]).parent
    report = f"; see {results['report']}" if "report" in results else ""
    print(f"\nThe model is in {folder}{report}")
    config = yaml.safe_load((folder / "config.yaml").read_bytes())
    needs_ilod = "VIT" in config["MODEL"]  # The backbone is ilod's own.
    print(f"To use it with Detectron2{'' if needs_ilod else ' alone'}:\n")
    print(textwrap.indent(_usage(folder, results, needs_ilod), "    "))


def _usage(folder: Path, results: dict[str, Any], needs_ilod: bool) -> str:
    imports, keys = ("import ilod\n", "ilod.add_ilod_config(cfg)\n") if needs_ilod else ("", "")
    return f"""\
{imports}from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.engine import DefaultPredictor

folder = {str(folder)!r}
cfg = get_cfg()
{keys}cfg.merge_from_file(f"{{folder}}/config.yaml")
cfg.MODEL.WEIGHTS = f"{{folder}}/model_final.pth"
cfg.MODEL.DEVICE = {results["device"]!r}
predictor = DefaultPredictor(cfg)
class_names = {results["class_names"]!r}
metadata = MetadataCatalog.get(cfg.DATASETS.TEST[0]).set(thing_classes=class_names)
"""
