"""The tables of a report, and their CSV, Markdown and LaTeX forms."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .series import Series, estimate
from .terminal import ERROR_KINDS, ap_unit, cell, columns

__all__ = ["Table", "as_csv", "as_latex", "as_markdown", "errors", "summary"]

_CSV = (
    *("AP50", "AP50_old", "AP50_new", "AP50_all_point", "AP50_all_point_old"),
    *("AP50_all_point_new", "AP75", "AP", "AP_old", "AP_new", "forgetting"),
)
_CONDITIONS = "ap_rule", "proposals"
_AGES = {"": "all", "_old": "old", "_new": "new"}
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


class Table(NamedTuple):
    """The first column is text, and the others are figures."""

    title: str
    header: list[str]
    rows: list[list[str]]


def summary(series: Sequence[Series], every_step: bool = False) -> Table:
    """A row for each series' last step, or for every step. Columns with no figure are left out."""
    rows: list[dict[str, Any]] = []
    for one in series:
        last = len(one.steps) - 1
        for index in range(0 if every_step else last, last + 1):
            step = one.steps[index]
            rows.append(
                {"method": one.name}
                | {title: one.figure(index, key) for title, key in columns(_rules(series)).items()}
                | {"retention": one.retention() if index == last else None}
                | {"objects": one.objects(index)}
                | {"step": step.step, "classes": len(step.per_class), "seeds": len(one.trials)}
            )
    header = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    if every_step:
        header.insert(1, header.pop(header.index("step")))
    when = "each" if every_step else "the last"
    title = f"Mean AP50 ({ap_unit(_rules(series))}) after {when} step"
    if "coco" in _rules(series):
        title += "; AP is over IoU 0.5 to 0.95"
    if any(len(one.trials) == 1 and one.steps[-1].evidence for one in series):
        title += "; 95% intervals in brackets"
    for source in dict.fromkeys(filter(None, (one.steps[-1].proposals for one in series))):
        title += f"; Fast R-CNN's proposals: {source}"
    return Table(title, header, [[cell(row[key]) for key in header] for row in rows])


def _rules(series: Sequence[Series]) -> list[str]:
    return [one.steps[-1].ap_rule for one in series]


def errors(series: Sequence[Series]) -> Table:
    rows = []
    for one in series:
        for group in one.steps[-1].errors:
            seeds = [trial.steps[-1].errors.get(group, {}) for trial in one.trials]
            shares = (estimate(seed.get(kind) for seed in seeds) for kind in ERROR_KINDS)
            rows.append([f"{one.name}, {group}", *map(cell, shares)])
    return Table("Per 100 objects, after the last step", ["classes", *ERROR_KINDS.values()], rows)


def _by_class(series: Sequence[Series]) -> Table:
    header = ["class", *(one.name for one in series)]
    rows = [[x, *(cell(one.figure(-1, "AP50", x)) for one in series)] for x in _classes(series)]
    if any(one.steps[-1].evidence for one in series):
        header.append("objects")
        for row in rows:
            counts = dict.fromkeys(one.objects(-1, row[0]) for one in series)
            row.append(" / ".join(str(count) for count in counts if count is not None))
    return Table(f"AP50 by class ({ap_unit(_rules(series))}) after the last step", header, rows)


def _classes(series: Sequence[Series]) -> list[str]:
    return list(dict.fromkeys(name for one in series for name in one.class_names))


def as_csv(series: Sequence[Series]) -> str:
    """A row for every run and step, with nothing averaged or rounded."""
    names = _classes(series)
    header = ["method", "seed", "step", "dataset", "new_classes", "classes", *_CSV, "retention"]
    rows: list[list[Any]] = [header + [f"AP50 {name}" for name in names] + list(_CONDITIONS)]
    rows[0] += [f"{key}{age}" for age in _AGES for key in ("objects", "AP50_low", "AP50_high")]
    for one in series:
        for run, steps in one.trials:
            kept = run.results.retention
            for step in steps:
                row: list[Any] = [one.name, run.results.seed, step.step, step.dataset]
                row += [", ".join(step.new_classes), len(step.per_class)]
                row += [getattr(step, key) for key in _CSV]
                row += [kept.retention if kept and step is steps[-1] else None]
                row += [step.per_class[x].AP50 if x in step.per_class else None for x in names]
                row += [getattr(step, key) for key in _CONDITIONS]
                for age in _AGES.values():
                    own = getattr(step.evidence, age, None)
                    bounds = own.intervals.get("AP50") if own else None
                    row += [own and own.objects, *(bounds or (None, None))]
                rows.append([_not_a_formula(value) for value in row])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return "\N{BYTE ORDER MARK}" + text.getvalue()  # Without it Excel does not assume UTF-8.


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_risky else value


def as_markdown(series: Sequence[Series]) -> str:
    blocks = []
    for title, header, rows in summary(series), _by_class(series):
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
    r"""Tables to \input, which need no package."""
    lines = [
        "% With a font for such characters, define \\ilodchar to be #2 before this file.",
        r"\providecommand{\ilodchar}[2]{[U+#1]}",
    ]
    for title, header, rows in summary(series), _by_class(series):
        for start in range(0, len(rows), _LATEX_ROWS):
            head, *body = (
                " & ".join(map(_latex, row)) + r" \\"
                for row in (header, *rows[start : start + _LATEX_ROWS])
            )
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
