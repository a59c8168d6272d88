"""Tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

__all__ = [
    "ERROR_KINDS",
    "ap_unit",
    "cell",
    "columns",
    "print_errors",
    "print_results",
    "print_table",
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
_AP_RULES = {"voc": "11-point", "coco": "COCO's rule"}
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


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text is aligned left and numbers right. Nothing is read as markup, or cut short."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        is_text = any(isinstance(row[index], str) and row[index] for row in rows)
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
    if scorable := [i for i, (_, row) in enumerate(rows) if row["AP50"] is not None]:
        names, rows = [names[i] for i in scorable], [rows[i] for i in scorable]
    scored = {
        name for _, row in rows for name, x in row["per_class"].items() if x["AP50"] is not None
    }
    classes = [name for name in rows[-1][1]["per_class"] if name in scored]
    rules = [row.get("ap_rule", "voc") for _, row in rows]
    print_table(
        f"AP50 by class ({ap_unit(rules)})",
        ["class", *names],
        (
            [name, *(row["per_class"].get(name, {"AP50": ""})["AP50"] for _, row in rows)]
            for name in classes
        ),
    )
    last = max(row["step"] for _, row in rows)
    print_errors(
        {name: row for name, (_, row) in zip(names, rows, strict=True) if row["step"] == last}
    )
    keys = columns(rules)
    print_table(
        f"Mean AP50 ({ap_unit(rules)}); old: the base classes, new: those added since"
        + ("; AP: over IoU 0.5 to 0.95" if "coco" in rules else ""),
        ["model", "classes", *keys],
        (
            [name, len(row["per_class"]), *map(row.get, keys.values())]
            for name, (_, row) in zip(names, rows, strict=True)
        ),
    )
    for source in dict.fromkeys(row["proposals"] for _, row in rows if "proposals" in row):
        print(f"Proposals: {source}")
