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
from ..utils.files import encode, replacing, write_bytes
from ..utils.ownership import OwnFiles, sealed
from .charts import accuracy_charts, loss_charts
from .runs import Run, read_runs
from .series import Series, group_runs
from .tables import as_csv, as_latex, as_markdown, errors, summary
from .terminal import cell

__all__ = ["write_report"]

logger = logging.getLogger(__name__)

_PICTURE_SIZE = 900, 900


def write_report(runs: Sequence[Path], out: Path) -> list[Path]:
    """Write the report of some runs. Only files that ilod wrote, unedited, are replaced.

    Args:
        runs: results files, or folders that hold some.
        out: a .html, .csv, .md or .tex file. A table beside a page is left out, with a warning,
            if somebody else's file has its name.

    Returns:
        The files that were written, `out` first.
    """
    writers = {".html": _as_page, ".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
    if out.suffix.lower() not in writers:
        raise InputError(f"{out}: a report's name ends in one of {', '.join(writers)}.")
    found, outputs = read_runs(runs), OwnFiles()
    tables = list(writers)[1:] if out.suffix.lower() == ".html" else []
    for path in (paths := [out, *map(out.with_suffix, tables)]):
        if path.is_dir() or path.resolve() in (run.file for run in found):
            raise InputError(f"{path} is a folder or an input. Give the report another name.")
    outputs.require_replaceable([out])
    series, contents = group_runs(found), {}
    for path in paths:
        if outputs.is_replaceable(path):
            contents[path] = encode(writers[path.suffix.lower()](series))
        else:
            logger.warning("%s is left as it is, since ilod cannot prove that it wrote it.", path)
    for path, content in contents.items():
        if path.suffix.lower() != ".csv":
            table = contents.get(out.with_suffix(".csv")) if path == out else None
            write_bytes(path, sealed(content, path.suffix, table))
        else:  # It can hold no comment, so a page vouches for it, or else the ledger does.
            with outputs.writing(path) if path == out else replacing(path) as temporary:
                temporary.write_bytes(content)
    return list(contents)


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
