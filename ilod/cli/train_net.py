"""Detectron2's usual command line, for a whole protocol."""

from argparse import Namespace
from functools import partial

from .. import require_detectron2
from ..errors import InputError
from ..report.terminal import print_results
from ..utils.console import say
from .guard import plain_errors
from .processes import in_every_process

__all__ = ["main"]

_EXAMPLES = """
Run every step of a protocol:
    python train_net.py --config-file configs/voc/15+5.yaml

Change some keys:
    python train_net.py --config-file configs/voc/15+5.yaml ILOD.METHOD finetune SEED 1
"""


def main(argv: list[str] | None = None) -> None:
    """Run a config's protocol with the given arguments, or else with those of the process."""
    with plain_errors():
        require_detectron2()
        from detectron2.engine import default_argument_parser

        parser = default_argument_parser(_EXAMPLES)
        parser.set_defaults(dist_url="auto")
        args = parser.parse_args(argv)
        if not args.config_file:
            raise InputError("Name a config with --config-file, such as configs/voc/15+5.yaml.")
        processes = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
        in_every_process(partial(_work, args), args.opts, *processes)


def _work(args: Namespace) -> None:
    from ..commands.run import run_and_report
    from ..config.loading import load_config

    cfg = load_config(args.config_file, args.opts)
    results = run_and_report(cfg, resume=args.resume, eval_only=args.eval_only)
    if results["steps"]:
        print_results([results])
        say("\nSaved " + " and ".join(results[key] for key in ("file", "report") if key in results))
