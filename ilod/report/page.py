"""The report of one run or several: a self-contained page, and its table in other formats."""

import base64
import io
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ..errors import InputError
from ..files import write_text
from .charts import accuracy_charts, loss_charts
from .runs import Run, read_runs
from .series import Series, group_runs
from .tables import as_csv, as_latex, as_markdown, errors, summary
from .terminal import cell

__all__ = ["write_report"]

logger = logging.getLogger(__name__)

_PICTURE_SIZE = 900, 900


def write_report(runs: Sequence[Path], out: Path) -> list[Path]:
    """Write `out`, and beside a page its table as .csv, .md and .tex. Returns what was written."""
    writers = {".html": _as_page, ".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
    if out.suffix.lower() not in writers:
        raise InputError(f"{out}: a report's name ends in one of {', '.join(writers)}.")
    paths = [out]
    if out.suffix.lower() == ".html":
        paths += [out.with_suffix(suffix) for suffix in writers if suffix != ".html"]
    found = read_runs(runs)
    for path in paths:
        if path.is_dir() or path.resolve() in (run.file for run in found):
            raise InputError(f"{path} is a folder or an input. Give the report another name.")
    series = group_runs(found)
    for path in paths:
        write_text(path, writers[path.suffix.lower()](series))
    return paths


def _as_page(series: Sequence[Series]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": cell, "counted": lambda names: Counter(names).most_common()}
    # A run with several test sets is in several series, but has one retention.
    runs = {run.file: (one, run) for one in reversed(series) for run, _ in reversed(one.trials)}
    return environment.get_template("page.html").render(
        series=series,
        runs=list(runs.values())[::-1],
        summary=summary(series),
        every_step=summary(series, every_step=True),
        errors=errors(series),
        accuracy_charts=accuracy_charts(series),
        losses=[(one, loss_charts(one)) for one in series],
        embed=_embed,
    )


def _embed(run: Run, name: str) -> str | None:
    """A picture as a data address. A page gets passed on, so it holds only what its run holds."""
    encoded = io.BytesIO()
    try:
        path = (run.file.parent / name).resolve()
        if not path.is_relative_to(run.file.parent):
            raise ValueError("it is outside the run's folder")
        with Image.open(path) as picture:
            picture.thumbnail(_PICTURE_SIZE)
            picture.convert("RGB").save(encoded, "JPEG", quality=85)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        logger.warning("%s: the picture %s is left out: %s", run.file, name, error)
        return None
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
