"""Tables on standard output."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

__all__ = [
    "ERROR_KINDS",
    "INTERVALS",
    "ap_unit",
    "cell",
    "columns",
    "objects",
    "print_errors",
    "print_results",
    "print_table",
    "supported",
]


# The keys of an error breakdown, with their headings.
ERROR_KINDS = {
    "found": "found",
    "missed_by_rpn": "no proposal",
    "missed_by_head": "low score",
    "badly_placed": "misplaced",
    "confused_with_old": "on old",
    "confused_with_new": "on new",
    "on_background": "on nothing",
}
INTERVALS = "In brackets: the 95% interval over the choice of test images."
_AP_RULES = {"voc": "11-point", "coco": "COCO's rule"}
_FIGURE = re.compile(r"[\d. ()/+-]+|n/a|too few")
_COLUMNS = {
    "voc": {"all-point": "AP50_all_point"},
    "coco": {"AP old": "AP_old", "AP new": "AP_new", "AP all": "AP"},
}


def ap_unit(rules: Iterable[str]) -> str:
    """What a table's AP50 is measured in, given its rows' AP rules."""
    return " or ".join(_AP_RULES[rule] for rule in dict.fromkeys(rules)) + ", %"


def columns(rules: Iterable[str]) -> dict[str, str]:
    """The headings and keys of a summary's figures, given its rows' AP rules."""
    own = {title: key for rule in rules for title, key in _COLUMNS[rule].items()}
    return {"old": "AP50_old", "new": "AP50_new", "all": "AP50", **own, "forgetting": "forgetting"}


def cell(value: Any) -> str:
    if value is None:
        return "n/a"
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def supported(row: dict[str, Any], key: str, name: str | None = None) -> str:
    """Format a figure with its 95% interval, as in "71.8 (65-78)".

    Args:
        row: one model's results on one dataset.
        key: a mean's key, such as "AP50_new", or a class's, such as "AP50".
        name: the class, for a class's figure.
    """
    evidence = row.get("evidence") or {}
    if name is None:
        metric, age = (key[:-4], key[-3:]) if key.endswith(("_old", "_new")) else (key, "all")
        value, own = row.get(key), evidence.get(age)
    else:
        metric, value = key, row["per_class"][name].get(key)
        own = evidence.get("per_class", {}).get(name)
    if not own or not own["objects"] or not key.startswith("AP"):
        return cell(value)
    if value is None:
        return cell(value) if own["intervals"] else "too few"
    return "{:.1f} ({:.0f}-{:.0f})".format(value, *own["intervals"][metric])


def objects(row: dict[str, Any]) -> str | None:
    """Format the numbers of old and new objects behind a row's means, as in "120 + 35"."""
    if not (evidence := row.get("evidence")):
        return None
    ages = ["old", "new"] if evidence.get("new") and evidence["new"]["objects"] else ["all"]
    return " + ".join(str(evidence[age]["objects"]) for age in ages)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text is aligned left and numbers right. Nothing is read as markup, or cut short."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        cells = (row[index] for row in rows if isinstance(row[index], str) and row[index])
        is_text = not all(index and _FIGURE.fullmatch(text) for text in cells)
        table.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(f"\n{title}", style="bold")
    console.print(table)


def print_errors(models: dict[str, dict[str, Any]]) -> None:
    """The error breakdowns of some results, by the names of their models."""
    print_table(
        "Per 100 objects: those found and missed, then the false detections by what they lie on",
        ["classes", *ERROR_KINDS.values()],
        (
            [f"{name} {group}".strip(), *(round(shares[kind]) for kind in ERROR_KINDS)]
            for name, row in models.items()
            for group, shares in row["errors"].items()
        ),
    )


def print_results(runs: Sequence[dict[str, Any]]) -> None:
    """The results of one protocol, under one method or several."""
    rows = [
        (run["method"] if row["step"] else None, row)
        for number, run in enumerate(runs)
        for row in run["steps"]
        if row["step"] or number == 0
    ]
    names = [f"step {row['step']}" + (f" {method}" if method else "") for method, row in rows]
    if len(set(names)) < len(names):
        names = [f"{name}, {row['dataset']}" for name, (_, row) in zip(names, rows, strict=True)]
    if scorable := [i for i, (_, row) in enumerate(rows) if _scored(row)]:
        names, rows = [names[i] for i in scorable], [rows[i] for i in scorable]
    scored = {name for _, row in rows for name in _scored(row)}
    classes = [name for name in rows[-1][1]["per_class"] if name in scored]
    rules = [row.get("ap_rule", "voc") for _, row in rows]
    print_table(
        f"AP50 by class ({ap_unit(rules)})",
        ["class", "objects", *names],
        (
            [
                name,
                " / ".join(map(str, _counts([row for _, row in rows], name))) or None,
                *(supported(x, "AP50", name) if name in x["per_class"] else "" for _, x in rows),
            ]
            for name in classes
        ),
    )
    last = max(row["step"] for _, row in rows)
    print_errors(
        {name: row for name, (_, row) in zip(names, rows, strict=True) if row["step"] == last}
    )
    keys = columns(rules)
    models = [row for _, row in rows]
    print_table(  # A model to a column, since the figures with their intervals are wide.
        f"Mean AP50 ({ap_unit(rules)}); old: the base classes, new: those added since"
        + ("; AP: over IoU 0.5 to 0.95" if "coco" in rules else ""),
        ["", *names],
        [
            ["classes", *(len(row["per_class"]) for row in models)],
            ["objects", *map(objects, models)],
            *(
                [title, *cells]
                for title, key in keys.items()
                if set(cells := [supported(row, key) for row in models]) != {"n/a"}
            ),
        ],
    )
    print(INTERVALS)
    for source in dict.fromkeys(row["proposals"] for _, row in rows if "proposals" in row):
        print(f"Proposals: {source}")


def _scored(row: dict[str, Any]) -> list[str]:
    return [name for name, scores in row["per_class"].items() if scores["AP50"] is not None]


def _counts(rows: Sequence[dict[str, Any]], name: str) -> list[int]:
    """The number of a class's objects in each of the rows' datasets."""
    by_dataset = {
        row["dataset"]: row["evidence"]["per_class"][name]["objects"]
        for row in rows
        if row.get("evidence") and name in row["per_class"]
    }
    return list(by_dataset.values())
