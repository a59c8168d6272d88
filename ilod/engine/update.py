"""One training iteration: forward, backward and optimizer, with nothing read back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.utils import comm
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from ..modeling.batch import Batch
from ..modeling.changes import has_hooks
from ..modeling.meta_arch import IncrementalRCNN
from ..modeling.runtime import synchronizes_processes
from ..utils.devices import on_device
from ..utils.gpu_memory import within_memory
from .launch import average_gradients

__all__ = ["Scalars", "Update", "obstacle_to_graphs"]


class Scalars(NamedTuple):
    """The named losses of an iteration, which are still on the device."""

    names: list[str]
    values: Tensor


class Update:
    """Trains a model on one batch of a loader at each call.

    On a GPU the iteration may be replayed as a CUDA graph. The optimizer is part of the graph if it
    is one of PyTorch's fused ones, in a run of one process. Otherwise it steps after the replay, on
    gradients averaged over the processes.

    Args:
        model: an `IncrementalRCNN`, or anything that wraps one.
        optimizer: updates its weights.
        clip_norm: the largest norm of all the gradients together. 0 does not clip.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, clip_norm: float = 0.0) -> None:
        self.model, self.optimizer, self.clip_norm = model, optimizer, clip_norm
        self._rates: dict[int, Tensor] = {}
        self._owner = object()  # Marks our graphs among the model's.

    def __call__(self, inputs: list[dict]) -> Scalars:
        """Train on a list of input dicts, and return the losses without waiting for them."""
        model: Any = self.model
        device = self._weights[0].device
        with on_device(device):
            if not obstacle_to_graphs(model):
                return self._replay(model, inputs)
            backward = partial(self._backward, partial(model, inputs))
            # One process cannot start its forward pass afresh while the others are within theirs.
            alone = comm.get_world_size() == 1 or not synchronizes_processes(model.modules())
            return _stacked(self._step(within_memory(backward, device) if alone else backward()))

    def _backward(self, forward: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        losses = forward()
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        return {name: x.detach() for name, x in (losses | {"total_loss": total}).items()}

    def _step(self, scalars: dict[str, Tensor]) -> dict[str, Tensor]:
        average_gradients(self._weights)
        if self.clip_norm > 0:
            scalars = scalars | {
                "grad_norm": nn.utils.clip_grad_norm_(self._weights, self.clip_norm)
            }
        self.optimizer.step()
        return scalars

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _replay(self, model: IncrementalRCNN, inputs: list[dict]) -> Scalars:
        optimizer, weights, replayer = self.optimizer, self._weights, model.runtime().replayer
        assert replayer is not None
        fused = type(optimizer) in (SGD, AdamW) and optimizer.defaults["fused"]
        inside = fused and optimizer.defaults.get("capturable", True) and comm.get_world_size() == 1
        context = self._owner, self._settings() if inside else len(weights)

        def iterate(batch: Batch) -> tuple[dict[str, Tensor], list[Tensor | None]]:
            scalars = self._backward(partial(model.losses, batch))
            return self._step(scalars) if inside else scalars, [weight.grad for weight in weights]

        model.visualize(inputs)
        with self._rates_on(model.device) if inside else nullcontext():
            scalars, grads = within_memory(
                lambda: replayer(iterate, [model.collate(inputs)], context), model.device
            )
        for weight, grad in zip(weights, grads, strict=True):  # Each graph has its own.
            weight.grad = grad
        return _stacked(scalars if inside else self._step(scalars))

    def _settings(self) -> str:
        """What a graph would freeze of the optimizer. If a hook changes it, a new graph is due."""
        groups = self.optimizer.param_groups
        return repr([{**group, "lr": None, "params": len(group["params"])} for group in groups])

    @contextmanager
    def _rates_on(self, device: torch.device) -> Iterator[None]:
        """The graph reads each learning rate from a tensor. Schedulers go on seeing floats."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for index, group in enumerate(groups):
            if index not in self._rates:
                self._rates[index] = torch.zeros((), device=device)
            group["lr"] = self._rates[index].fill_(rates[index])
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


def _stacked(scalars: dict[str, Tensor]) -> Scalars:
    return Scalars(list(scalars), torch.stack(list(scalars.values())))


def obstacle_to_graphs(model: Any) -> str | None:
    """Say why a model's training step is never a CUDA graph, or return None if it may be one."""
    if type(model) is not IncrementalRCNN or has_hooks([model]):
        return "a graph would skip the code that wraps or extends the model"
    if not (obstacle := model.runtime().obstacle) and not model.method.capturable:
        return f"the method {type(model.method).__name__} is not declared capturable"
    return obstacle
