"""Detectron2's usual command line, for a whole protocol."""

from argparse import Namespace

from .. import require_detectron2
from ..errors import InputError
from .guard import plain_errors

__all__ = ["main"]

_EXAMPLES = """
Run every step of a protocol:
    python train_net.py --config-file configs/voc/15+5.yaml

Change some keys:
    python train_net.py --config-file configs/voc/15+5.yaml ILOD.METHOD finetune SEED 1
"""


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        require_detectron2()
        from detectron2.engine import default_argument_parser, launch

        args = default_argument_parser(_EXAMPLES).parse_args(argv)
        if not args.config_file:
            raise InputError("Name a config with --config-file, such as configs/voc/15+5.yaml.")
        where = args.num_machines, args.machine_rank, args.dist_url
        launch(_work, max(args.num_gpus, 1), *where, args=(args,))


def _work(args: Namespace) -> None:
    from detectron2.utils import comm

    from ..config_files import load_config
    from ..console import say, setup_logging
    from ..engine.run import run
    from ..report.terminal import print_results

    with plain_errors():
        setup_logging(quiet=not comm.is_main_process())
        cfg = load_config(args.config_file, args.opts)
        results = run(cfg, resume=args.resume, eval_only=args.eval_only)
        if comm.is_main_process() and results["steps"]:
            print_results([results])
            say(
                "\nSaved "
                + " and ".join(results[key] for key in ("file", "report") if key in results)
            )
