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
from . import charts, confusion, tables
from .formats import as_csv, as_latex, as_markdown
from .series import Run, Series, group_runs, read_runs
from .verdict import verdict

__all__ = ["write_report"]

logger = logging.getLogger(__name__)

_MAX_IMAGE_SIZE = 900, 900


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
    loaded, outputs = read_runs(runs), OwnFiles()
    companions = list(writers)[1:] if out.suffix.lower() == ".html" else []
    for path in (paths := [out, *map(out.with_suffix, companions)]):
        if path.is_dir() or path.resolve() in (run.file for run in loaded):
            raise InputError(f"{path} is a folder or an input. Give the report another name.")
    outputs.require_replaceable([out])
    series, contents = group_runs(loaded), {}
    for path in paths:
        if outputs.is_replaceable(path):
            contents[path] = encode(writers[path.suffix.lower()](series))
        else:
            logger.warning("%s is left as it is, since ilod cannot prove that it wrote it.", path)
    for path, content in contents.items():
        if path.suffix.lower() != ".csv":
            table = contents.get(out.with_suffix(".csv")) if path == out else None
            write_bytes(path, sealed(content, path.suffix, table))
        else:  # It can hold no comment, so its hash goes in the page, or else in the ledger.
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
    environment.globals |= {"charts": charts, "tables": tables, "embed": _embed, "Counter": Counter}
    environment.globals |= {"verdict": verdict, "confusion": confusion}
    runs: dict[Path, tuple[str, Run]] = {}
    for one in series:
        for run in one.runs:  # A file with several test sets is in several series, but shown once.
            seed = f", seed {run.results.seed}" if len(one.runs) > 1 else ""
            runs.setdefault(run.file, (one.name + seed, run))
    return environment.get_template("page.html").render(series=series, runs=list(runs.values()))


def _embed(run: Run, name: str) -> str | None:
    """Return an image as a data URL. A page gets passed on, so only its run's files go in."""
    encoded = io.BytesIO()
    try:
        path = (run.file.parent / name).resolve()
        if not path.is_relative_to(run.file.parent):
            raise ValueError("it is outside the run's folder")
        with Image.open(path) as image:
            image.thumbnail(_MAX_IMAGE_SIZE)
            image.convert("RGB").save(encoded, "JPEG", quality=85)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        logger.warning("%s: the image %s is left out: %s", run.file, name, error)
        return None
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
