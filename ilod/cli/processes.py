"""Running a command in as many processes as its options or torchrun ask for."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial

from ..errors import InputError
from ..utils.console import setup_logging
from .guard import plain_errors

__all__ = ["in_every_process"]


def in_every_process(
    command: Callable[[], None],
    settings: Sequence[str],
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> None:
    """Run a command in every process, of which only the first prints.

    Args:
        command: a picklable function.
        settings: the user's config keys and values in turn, which may choose the device.
        num_gpus: the number of processes on each machine.
        num_machines: the number of machines.
        machine_rank: this machine's index among them.
        dist_url: the address of the first machine, or "auto" if there is only one.
    """
    from ..engine.launch import launch
    from ..utils.devices import chosen_device

    device = chosen_device(settings)
    if ":" in device and max(num_gpus, int(os.getenv("LOCAL_WORLD_SIZE", "1"))) > 1:
        raise InputError(
            f"MODEL.DEVICE {device} would put every process on one GPU. Leave it out, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES."
        )
    launch(
        partial(_quietly_unless_first, command),
        on_gpu=device != "cpu",
        processes=max(num_gpus, 1),
        machines=num_machines,
        machine_rank=machine_rank,
        url=dist_url,
    )


def _quietly_unless_first(command: Callable[[], None]) -> None:
    from detectron2.utils import comm

    is_first = comm.is_main_process()
    setup_logging(quiet=not is_first)
    with plain_errors(), redirect_stdout(sys.stdout if is_first else io.StringIO()):
        command()
