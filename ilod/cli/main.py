"""The `ilod` command. Each subcommand calls one function, and prints what it returns."""

import json as json_module
import sys
from pathlib import Path
from typing import Any

import ilod

from .arguments import parse
from .guard import plain_errors

__all__ = ["main"]

BELOW_MIN_RETENTION = 3


def main(argv: list[str] | None = None) -> None:
    arguments = vars(parse(sys.argv[1:] if argv is None else argv))
    if "rename" in arguments:
        arguments["rename"] = dict(arguments["rename"] or ())
    with plain_errors():
        from ..console import setup_logging

        setup_logging()
        globals()[f"_{arguments.pop('command')}"](**arguments)


def _print_json(value: Any) -> None:
    print(json_module.dumps(value, indent=1))


def _demo(out: Path, settings: list[str]) -> None:
    ilod.require_detectron2()
    from ..demo.story import run_demo
    from ..report.terminal import print_results

    print_results(run_demo(out, settings))
    print(f"\nLook at {out / 'forgetting.png'} and {out / 'report.html'}")


def _inspect(data: str, split: str | None, new: list[str] | None, json: bool) -> None:
    from ..data.summary import inspect_dataset
    from .printing import print_summary

    (_print_json if json else print_summary)(inspect_dataset(data, split, new))


def _train(**arguments: Any) -> None:
    from .printing import print_outcome

    print_outcome(ilod.train(**arguments))


def _add(min_retention: float | None, **arguments: Any) -> None:
    results = ilod.add(**arguments)
    from ..tasks.judging import shortfalls
    from .printing import print_outcome

    print_outcome(results)
    if min_retention and (causes := shortfalls(results["retention"], min_retention)):
        print(f"Retention is not {min_retention:g}%: {'; '.join(causes)}.", file=sys.stderr)
        sys.exit(BELOW_MIN_RETENTION)


def _eval(json: bool, **arguments: Any) -> None:
    from .printing import print_evaluation

    (_print_json if json else print_evaluation)(ilod.evaluate(**arguments))


def _predict(json: bool, out: str | None, **arguments: Any) -> None:
    from .printing import print_predictions

    out = out or (None if json else "predictions")
    entries = ilod.predict(out=out, **arguments)
    if json:
        _print_json(entries)
    else:
        print_predictions(entries, arguments["threshold"], out)
    if failed := sum("error" in entry for entry in entries):
        sys.exit(f"Error: {failed} of the files could not be read.")


def _report(runs: list[Path], out: Path) -> None:
    from ..report.page import write_report

    print("\n".join(f"Wrote {path}" for path in write_report(runs, out)))


def _export(**arguments: Any) -> None:
    ilod.export_to(**arguments)
    print(f"Wrote {arguments['out']}")
