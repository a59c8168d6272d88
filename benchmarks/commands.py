#!/usr/bin/env python
"""Time each command on a dataset, from a shell and from Python.

A shell's time is that of a whole process. Python's is that of a call in a process which has
imported ilod. Each form has its own outputs, and its own feature cache, which starts empty.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod
from ilod.data import load_dataset
from ilod.report.page import write_report

FUNCTIONS: dict[str, Callable] = {
    "train": ilod.train,
    "add": ilod.add,
    "inspect": ilod.inspect,
    "eval": ilod.evaluate,
    "predict": ilod.predict,
    "edit": ilod.edit,
    "export": ilod.export_to,
    "report": write_report,
}

Job = tuple[str, list[Any], dict[str, Any]]  # The title's first word is the command.


def jobs(args: argparse.Namespace, folder: Path) -> Iterator[Job]:
    """Yield each job's title, arguments and options, with its outputs in `folder`."""
    first, second, data = folder / "first", folder / "second", args.data
    length = {"iters": args.iters} if args.iters else {}
    images = [x["file_name"] for x in load_dataset(data).records[: args.predicted]]
    yield "inspect DATA", [data], {}
    yield "train", [data], {"out": first, "classes": args.old, "preset": args.preset} | length
    yield "add", [first, data], {"out": second, "classes": args.new} | length
    yield "inspect MODEL", [second], {}
    yield "eval", [second, data], {}
    yield "predict", [second, images], {"out": folder / "drawn"}
    yield "predict --format coco", [second, images], {"out": folder / "coco", "format": "coco"}
    yield "edit --remove", [second], {"out": folder / "edited", "remove": args.new[:1]}
    for format in "onnx", "torchscript":
        yield f"export --format {format}", [second], {"out": folder / format, "format": format}
    yield "report", [[second]], {"out": folder / "report.html"}


def in_shell(command: str, arguments: list[Any], options: dict[str, Any]) -> None:
    words = [x for item in arguments for x in (item if isinstance(item, list) else [item])]
    for name, value in options.items():
        words += [f"--{name}", ",".join(value) if isinstance(value, list) else value]
    line = [sys.executable, "-m", "ilod", command, *map(str, words)]
    if (process := subprocess.run(line, capture_output=True, text=True, check=False)).returncode:
        sys.exit(process.stderr)


def in_python(command: str, arguments: list[Any], options: dict[str, Any]) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        FUNCTIONS[command](*arguments, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option, names = parser.add_argument, partial(str.split, sep=",")
    option("data", type=Path, help="a dataset that is labelled for the old and the new classes")
    option("--old", type=names, required=True, metavar="A,B", help="the classes to train")
    option("--new", type=names, required=True, metavar="A,B", help="the classes to add")
    option("--preset", default="frozen")
    option("--iters", type=int, help="of both trainings; by default they follow the data")
    option("--predicted", type=int, default=100, metavar="N", help="the images to detect in")
    args = parser.parse_args()
    print("| Command | Shell, s | Python, s |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {run: Path(scratch, run.__name__) for run in (in_shell, in_python)}
        for pair in zip(*(jobs(args, folder) for folder in folders.values()), strict=True):
            times = []
            for (run, folder), (title, *rest) in zip(folders.items(), pair, strict=True):
                os.environ["XDG_CACHE_HOME"], start = str(folder / "cache"), time.perf_counter()
                run(title.split()[0], *rest)
                times.append(f"{time.perf_counter() - start:.1f}")
            print(f"| `{title}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
