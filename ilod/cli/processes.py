"""Running a command in as many processes as its options or torchrun ask for."""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial

from .. import require_detectron2
from ..errors import InputError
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
    """Only the first process prints. `command` must be picklable."""
    require_detectron2()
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

    from ..utils.console import setup_logging

    with plain_errors(), contextlib.ExitStack() as stack:
        setup_logging(quiet=not comm.is_main_process())
        if not comm.is_main_process():
            stack.enter_context(
                contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w")))
            )
        command()
