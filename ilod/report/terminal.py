"""Printing tables on standard output."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..experiment.results import Results
from .tables import ScoredModel, cell, class_table, error_table, summary_table

__all__ = ["print_results", "print_table"]

_FIGURE = re.compile(r"[\d. ()/+-]+|n/a|too few|\d+ of \d+")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table, text to the left and numbers to the right. No cell is markup or cut short."""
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


def print_results(runs: Sequence[dict[str, Any]]) -> None:
    """Print the scores of one protocol, given the results of each method that it was run with."""
    steps = [
        (f"step {step.step} {results.method}" if step.step else "step 0", step)
        for number, results in enumerate(map(Results.model_validate, runs))
        for step in results.steps
        if step.step or number == 0  # The methods share their base.
    ]
    if len(dict(steps)) < len(steps):
        steps = [(f"{name}, {step.dataset}", step) for name, step in steps]
    scored = [step.scored_classes for _, step in steps]
    steps = [pair for pair, names in zip(steps, scored, strict=True) if names] or steps
    models = [ScoredModel(name, [step]) for name, step in steps]
    last = max((step for _, step in steps), key=lambda step: step.step)

    print_table(*class_table(models, [x for x in last.per_class if any(x in y for y in scored)]))
    print_table(*error_table([ScoredModel(name, [x]) for name, x in steps if x.step == last.step]))
    # Here a model is a column, because scores with their intervals are too wide for a row.
    title, header, rows = summary_table(models, "of the old (base), new and all classes")
    names, *columns = zip(header, *rows, strict=True)
    print_table(title, ["", *names[1:]], (x for x in columns if x[0] not in ("step", "seeds")))
