"""Starting one process for each GPU, or several on a CPU, and keeping their models equal."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm
from torch import Tensor, nn

from ..errors import InputError

__all__ = ["any_process", "average_gradients", "broadcast_model", "launch"]


def launch(
    function: Callable[[], None],
    *,
    on_gpu: bool,
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Call `function` in every process of a run: those that torchrun made, or new ones.

    Unlike Detectron2's `launch`, it also works on CPUs, through gloo.

    Args:
        function: the work of each process. It must be picklable.
        on_gpu: whether each process takes a GPU of its own.
        processes: how many there are on each machine.
        machines: how many machines there are.
        machine_rank: this machine's index among them.
        url: where the first machine listens. "auto" finds a free port on a single machine.
    """
    if "LOCAL_RANK" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1:
        local, processes, rank, world = (
            int(os.environ[name])
            for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE")
        )
        _work(local, function, on_gpu, processes, world // processes, rank // processes, "env://")
    elif processes * machines == 1:
        function()
    else:
        if on_gpu and processes > torch.cuda.device_count():
            raise InputError(
                f"--num-gpus is {processes}, but there are {torch.cuda.device_count()}."
            )
        if url == "auto":
            if machines > 1:
                raise InputError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
            with socket.create_server(("127.0.0.1", 0)) as free:
                url = f"tcp://127.0.0.1:{free.getsockname()[1]}"
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // processes, 1)))
        _supervise(
            mp.spawn(
                _work, (function, on_gpu, processes, machines, machine_rank, url), processes, False
            )
        )


def _supervise(context: Any) -> None:
    """Pass on a request to stop. If one process ends with an error, the others are ended too."""

    def forward(*_: Any) -> None:
        for process in context.processes:
            process.terminate()

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, forward)
    try:
        while not context.join():
            pass
    except mp.ProcessExitedException as error:
        if error.exit_code > 0:  # It has said why.
            sys.exit(error.exit_code)
        sys.exit(f"Error: {error}. --resume goes on from the last checkpoint.")


def _work(
    local_rank: int,
    function: Callable[[], None],
    on_gpu: bool,
    processes: int,
    machines: int,
    machine_rank: int,
    url: str,
) -> None:
    if on_gpu:
        torch.cuda.set_device(local_rank)
    rank, backend = machine_rank * processes + local_rank, "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, url, world_size=machines * processes, rank=rank)
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(processes)
    function()
    dist.destroy_process_group()


def broadcast_model(model: nn.Module) -> None:
    """Give every process the first one's weights and buffers."""
    for tensor in model.state_dict().values() if comm.get_world_size() > 1 else ():
        dense = tensor.contiguous()
        dist.broadcast(dense, 0)
        tensor.copy_(dense)


def average_gradients(weights: Sequence[Tensor]) -> None:
    """Average the gradients of `weights` over all processes.

    It is one all-reduce after the backward pass, which can therefore be a CUDA graph.
    """
    if (world := comm.get_world_size()) == 1:
        return
    weights = [weight for weight in weights if weight.requires_grad]  # Or weight decay moves them.
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    grads: list[Any] = [weight.grad for weight in weights]
    flat = torch.cat([grad.flatten() for grad in grads]).div_(world)
    dist.all_reduce(flat)
    parts = flat.split([grad.numel() for grad in grads])
    torch._foreach_copy_(grads, [x.view(grad.shape) for x, grad in zip(parts, grads, strict=True)])


def any_process(flag: bool) -> bool:
    """Return whether `flag` is set in any process. It goes through gloo, so no GPU waits."""
    if comm.get_world_size() == 1:
        return flag
    count = torch.tensor(int(flag))
    dist.all_reduce(count, group=comm._get_global_gloo_group())
    return bool(count)
