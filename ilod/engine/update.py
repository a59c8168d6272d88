"""One training iteration: forward, backward and optimizer, with nothing read back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from ..modeling.batch import Batch
from ..rcnn import IncrementalRCNN

__all__ = ["Scalars", "Update"]


class Scalars(NamedTuple):
    names: list[str]
    values: Tensor  # On the device, and valid until the next iteration.


class Update:
    """Call it with a batch from a loader to train on that batch.

    On a GPU the iteration is replayed as a CUDA graph if the method allows it. The optimizer is
    part of the graph if it is one of PyTorch's fused ones; any other steps after the replay.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, clip_norm: float = 0.0) -> None:
        self.model, self.optimizer, self.clip_norm = model, optimizer, clip_norm
        self._rates: dict[int, Tensor] = {}

    def __call__(self, inputs: list[dict]) -> Scalars:
        model: Any = self.model
        # Whatever wraps or extends the model has code of its own to run in every iteration.
        bare = type(model) is IncrementalRCNN and not _hooked(model)
        if bare and model.method.capturable and (replayer := model.runtime().replayer):
            return self._replay(model, replayer, inputs)
        return self._iterate(lambda: model(inputs), self.optimizer.step)

    def _iterate(self, forward: Callable[[], dict[str, Tensor]], step: Callable) -> Scalars:
        self.optimizer.zero_grad()
        scalars = dict(forward())
        scalars["total_loss"] = torch.stack(list(scalars.values())).sum()
        scalars["total_loss"].backward()
        if self.clip_norm > 0:
            scalars["grad_norm"] = nn.utils.clip_grad_norm_(self._weights, self.clip_norm)
        step()
        return Scalars(list(scalars), torch.stack(list(scalars.values())).detach())

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _replay(self, model: IncrementalRCNN, replayer: Callable, inputs: list[dict]) -> Scalars:
        optimizer, weights = self.optimizer, self._weights
        fused = type(optimizer) in (SGD, AdamW) and optimizer.defaults["fused"]
        inside = bool(fused and optimizer.defaults.get("capturable", True))

        def iterate(*tensors: Tensor) -> tuple[Scalars, list[Tensor | None]]:
            step = optimizer.step if inside else lambda: None
            scalars = self._iterate(lambda: model.losses(Batch(*tensors)), step)
            return scalars, [weight.grad for weight in weights]

        model.visualize(inputs)
        batch = model.collate(inputs)
        if inside:
            with self._rates_on(model.device):
                scalars, grads = replayer(iterate, batch, (self, self._settings()))
        else:
            scalars, grads = replayer(iterate, batch, (self, len(weights)))
        for weight, grad in zip(weights, grads, strict=True):  # Each graph has its own.
            weight.grad = grad
        if not inside:
            optimizer.step()
        return scalars

    def _settings(self) -> str:
        """What a graph would freeze of the optimizer. If a hook changes it, a new graph is due."""
        groups = self.optimizer.param_groups
        return repr([{**group, "lr": None, "params": len(group["params"])} for group in groups])

    @contextmanager
    def _rates_on(self, device: torch.device) -> Iterator[None]:
        """The graph reads each rate from a tensor; schedulers and hooks go on seeing floats."""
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


def _hooked(model: nn.Module) -> bool:
    return bool(model._forward_hooks or model._forward_pre_hooks)
