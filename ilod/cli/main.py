"""The `ilod` command. Each subcommand calls one function, and prints what it returns."""

import json as json_module
import sys
from functools import partial
from pathlib import Path
from typing import Any

import ilod

from . import train_net
from .arguments import parse
from .guard import plain_errors
from .processes import in_every_process

__all__ = ["main"]

BELOW_MIN_RETENTION = 3
_PROCESS_OPTIONS = "num_gpus", "num_machines", "machine_rank", "dist_url"


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"]:  # Its arguments are Detectron2's.
        return train_net.main(argv[1:])
    arguments = vars(parse(argv))
    if "rename" in arguments:
        arguments["rename"] = dict(arguments["rename"] or ())
    with plain_errors():
        from ..console import setup_logging

        setup_logging()
        command = globals()[f"_{arguments.pop('command')}"]
        where = {key: arguments.pop(key) for key in _PROCESS_OPTIONS if key in arguments}
        if where:
            in_every_process(partial(command, **arguments), arguments["settings"], **where)
        else:
            command(**arguments)


def _print_json(value: Any) -> None:
    print(json_module.dumps(value, indent=1))


def _demo(out: Path, settings: list[str]) -> None:
    ilod.require_detectron2()
    from ..demo.story import run_demo
    from ..report.terminal import print_results

    print_results(run_demo(out, settings))
    print(f"\nLook at {out / 'forgetting.png'} and {out / 'report.html'}")


def _inspect(
    data: str, split: str | None, new: list[str] | None, json: bool, **model: str | None
) -> None:
    from ..data.summary import inspect_dataset
    from .printing import print_summary

    if model["model"]:
        detector = ilod.Detector.open(**model)
        from ..analysis.unlabelled import inspect_with_model

        summary = inspect_with_model(data, detector, split, new)
    elif any(model.values()):
        raise ilod.InputError("--config and --class-names describe a --model; give that too.")
    else:
        summary = inspect_dataset(data, split, new)
    (_print_json if json else print_summary)(summary)


def _analyze(json: bool, **arguments: Any) -> None:
    ilod.require_detectron2()
    from ..analysis.rpn import analyze
    from .printing import print_analysis

    (_print_json if json else print_analysis)(analyze(**arguments))


def _paper(**arguments: Any) -> None:
    ilod.require_detectron2()
    from ..analysis.paper import reproduce
    from .printing import print_comparison

    print_comparison(reproduce(**arguments))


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


def _eval(json: bool, ap_rule: str | None, **arguments: Any) -> None:
    from .printing import print_evaluation

    arguments |= {"ap_rule": ap_rule} if ap_rule else {}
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
