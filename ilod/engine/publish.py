"""A run's results on disk: JSON, and the report that is made from it."""

from pathlib import Path
from typing import Any

from detectron2.utils import comm

from ..files import write_json
from ..report.page import write_report

__all__ = ["publish"]

FORMAT_VERSION = 1


def publish(folder: Path, results: dict[str, Any], name: str = "results") -> dict[str, Any]:
    """Save `results`, and return them with the paths of the "file" and of any "report"."""
    results = {"format_version": FORMAT_VERSION} | results
    paths = {"file": folder / f"{name}.json"}
    if name == "results" and results["steps"]:
        paths["report"] = folder / "report.html"
    if comm.is_main_process():
        write_json(paths["file"], results)
        if "report" in paths:
            write_report([paths["file"]], paths["report"])
    return results | {key: str(path) for key, path in paths.items()}
