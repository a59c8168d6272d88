"""The `ilod` command. Each subcommand calls one function, and prints what it returns."""

import gc
import io
import json as json_module
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ilod

from ..errors import Interrupted
from ..report.terminal import print_results
from ..utils.bulk import gc_paused
from ..utils.console import setup_logging
from . import printing, train_net
from .arguments import parse
from .guard import plain_errors
from .processes import in_every_process

__all__ = ["main"]

BELOW_LEVEL = 3  # The exit status of a model that fails --min-ap or --min-retention.
_PROCESS_OPTIONS = "num_gpus", "num_machines", "machine_rank", "dist_url"


def main(argv: list[str] | None = None) -> None:
    """Run the `ilod` command with the given arguments, or else with those of the process."""
    is_whole_process = argv is None
    argv = sys.argv[1:] if argv is None else argv
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # A file's name need not be valid Unicode.
            stream.reconfigure(errors="backslashreplace")
    if argv[:1] == ["run"]:  # Its arguments are Detectron2's.
        return train_net.main(argv[1:])
    arguments = vars(parse(argv))
    if "rename" in arguments:
        arguments["rename"] = dict(arguments["rename"] or ())
    with plain_errors():
        setup_logging()
        if arguments["command"] not in ("inspect", "report"):  # These two work without PyTorch.
            ilod.require_detectron2()
            if is_whole_process:
                _import_libraries()
        command = globals()[f"_{arguments.pop('command')}"]
        processes = {key: arguments.pop(key) for key in _PROCESS_OPTIONS if key in arguments}
        if processes:
            in_every_process(partial(command, **arguments), arguments["settings"], **processes)
        else:
            with _sigterm_as_ctrl_c():
                command(**arguments)


def _import_libraries() -> None:
    """Load PyTorch and Detectron2, and keep the garbage collector off their many objects.

    Its passes over them, while they load and as the process ends, take a third of a short command.
    """
    with gc_paused():
        import_module("ilod.registration")
        gc.freeze()


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Unwind on SIGTERM, so that unfinished files are removed."""

    def interrupt(number: int, _: Any) -> None:
        raise Interrupted("", number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _print_json(value: Any) -> None:
    print(json_module.dumps(value, indent=1))


def _demo(out: Path, settings: list[str]) -> None:
    from ..commands.demo.run import run_demo

    runs, (comparison, page) = run_demo(out, settings)
    print_results(runs)
    print(f"\nLook at {comparison} and {page}")


def _inspect(json: bool, **arguments: Any) -> None:
    from ..commands.inspect import inspect

    summary = inspect(**arguments)
    show = printing.print_model if "steps" in summary else printing.print_summary
    (_print_json if json else show)(summary)


def _analyze(json: bool, **arguments: Any) -> None:
    from ..commands.analyze.rpn import analyze

    (_print_json if json else printing.print_analysis)(analyze(**arguments))


def _paper(**arguments: Any) -> None:
    from ..commands.paper.reproduce import reproduce

    printing.print_comparison(reproduce(**arguments))


def _train(**arguments: Any) -> None:
    _conclude(ilod.train(**arguments))


def _add(**arguments: Any) -> None:
    _conclude(ilod.add(**arguments))


def _conclude(results: dict[str, Any]) -> None:
    printing.print_outcome(results)
    if results["shortfalls"]:
        print("\n".join(results["shortfalls"].values()), file=sys.stderr)
        sys.exit(BELOW_LEVEL)


def _edit(json: bool, merge: list[tuple[str, list[str]]], **arguments: Any) -> None:
    groups: dict[str, list[str]] = {}
    for name, members in merge:
        groups.setdefault(name, []).extend(members)
    (_print_json if json else printing.print_edit)(ilod.edit(merge=groups, **arguments))


def _eval(json: bool, **arguments: Any) -> None:
    (_print_json if json else printing.print_evaluation)(ilod.evaluate(**arguments))


def _predict(json: bool, out: str | None, **arguments: Any) -> None:
    from ..commands.predict import stream_predictions
    from ..evaluation.retention import CONFIDENT

    format = arguments["format"]
    out = out or (None if json and format == "json" else "predictions")
    lists_all = arguments["threshold"] is None and format == "json"
    with closing(stream_predictions(out=out, **arguments)) as entries:
        failed = printing.print_predictions(entries, CONFIDENT * lists_all, out, format, json)
    if failed:
        sys.exit(f"Error: {failed} of the files could not be read.")


def _report(runs: list[Path], out: Path) -> None:
    from ..report.page import write_report

    print("\n".join(f"Wrote {path}" for path in write_report(runs, out)))


def _export(**arguments: Any) -> None:
    ilod.export_to(**arguments)
    print(f"Wrote {arguments['out']}")
