"""A run's results on disk: JSON, and the report that is made from it."""

import json
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from ..checkpoint.version import FORMAT_VERSION
from ..report.page import write_report
from ..utils.files import write_json
from ..utils.ownership import OwnFiles, numbered

__all__ = ["publish"]


def publish(folder: Path, results: dict[str, Any], name: str = "results") -> dict[str, Any]:
    """Save a run's results and report. One whose name is taken gets a numbered name instead.

    Args:
        folder: the run's folder.
        results: what to save, with its "steps".
        name: that of the JSON file. Only "results" gets a report.

    Returns:
        The results, with the paths of their "file" and of any "report".
    """
    results = {"format_version": FORMAT_VERSION} | results
    paths = {"file": next(filter(_is_free_for_results, numbered(folder / f"{name}.json")))}
    if name == "results" and results["steps"]:
        paths["report"] = OwnFiles().free_name(folder / "report.html")
    if comm.is_main_process():
        write_json(paths["file"], results)
        if "report" in paths:
            write_report([paths["file"]], paths["report"])
    return results | {key: str(path) for key, path in paths.items()}


def _is_free_for_results(path: Path) -> bool:
    """Results of every version are marked by these keys."""
    try:
        return json.loads(path.read_bytes()).keys() >= {"format_version", "method", "steps"}
    except FileNotFoundError:
        return True
    except (OSError, ValueError, AttributeError, RecursionError):
        return False
