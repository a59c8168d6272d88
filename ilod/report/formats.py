"""A report's tables as CSV, Markdown and LaTeX, in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import batched
from typing import Any

from .series import Series
from .tables import Table, class_table, series_models, summary_table

__all__ = ["as_csv", "as_latex", "as_markdown"]

_CSV_SCORES = (
    *("AP50", "AP50_old", "AP50_new", "AP50_all_point", "AP50_all_point_old"),
    *("AP50_all_point_new", "AP75", "AP", "AP_old", "AP_new", "forgetting"),
)
_LATEX_ROWS = 40  # A tabular cannot run on to the next page.
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    # These would join a row's closing \\, or a neighbour in a ligature.
    "[": "{[}",
    "*": "{*}",
    "-": "-{}",
    "`": r"\`{}",
}


def _class_names(series: Sequence[Series]) -> list[str]:
    return list(dict.fromkeys(name for one in series for name in one.class_names))


def _tables(series: Sequence[Series]) -> tuple[Table, Table]:
    models = series_models(series)
    when, by_class = "after the last step", class_table(models, _class_names(series))
    return summary_table(models, when), by_class._replace(title=f"{by_class.title} {when}")


def as_csv(series: Sequence[Series]) -> str:
    """Return CSV with a row for every run and step, in which nothing is averaged or rounded."""
    rows, class_names = [], _class_names(series)
    for name, run in ((one.name, run) for one in series for run in one.runs):
        for step in run.steps:
            row: dict[str, Any] = {"method": name, "seed": run.results.seed, "step": step.step}
            row |= {"dataset": step.dataset, "new_classes": ", ".join(step.new_classes)}
            row |= {"classes": len(step.per_class)} | {x: getattr(step, x) for x in _CSV_SCORES}
            retention = run.results.retention if step is run.steps[-1] else None
            row["retention"] = retention.retention if retention else None
            row |= {f"AP50 {x}": getattr(step.per_class.get(x), "AP50", None) for x in class_names}
            row |= {"ap_rule": step.ap_rule, "proposals": step.proposals}
            for group in "", "_old", "_new":
                support = step.support(f"AP50{group}")
                interval = support.intervals.get("AP50") if support else None
                row[f"objects{group}"] = support.objects if support else None
                row[f"AP50_low{group}"], row[f"AP50_high{group}"] = interval or (None, None)
            rows.append(row)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([rows[0].keys(), *(map(_not_a_formula, row.values()) for row in rows)])
    return "\N{BYTE ORDER MARK}" + text.getvalue()  # Without it Excel does not assume UTF-8.


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_risky else value


def as_markdown(series: Sequence[Series]) -> str:
    """Return the summary and the AP of each class as Markdown tables."""
    blocks = []
    for title, header, rows in _tables(series):
        lines = [list(map(_markdown, row)) for row in (header, *rows)]
        lines.insert(1, [":--", *["--:"] * (len(header) - 1)])
        blocks.append(
            f"{_markdown(title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
        )
    return "\n".join(blocks)


def _markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_latex(series: Sequence[Series]) -> str:
    """Return the summary and the AP of each class as LaTeX tables that need no package."""
    lines = [
        "% With a font for such characters, define \\ilodchar to be #2 before this file.",
        r"\providecommand{\ilodchar}[2]{[U+#1]}",
    ]
    for title, header, rows in _tables(series):
        for page in batched(rows, _LATEX_ROWS):
            head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (header, *page))
            lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{_latex(title)}}}"]
            lines += [r"\footnotesize\setlength{\tabcolsep}{3pt}"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline", head]
            lines += [r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    def escape(char: str) -> str:
        if char in _LATEX:
            return _LATEX[char]
        if re.fullmatch("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]", char):  # What LaTeX's default font has.
            return char
        return rf"\ilodchar{{{ord(char):04X}}}{{{char if char.isprintable() else ''}}}"

    return "".join(map(escape, " ".join(text.split())))
