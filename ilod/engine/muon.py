"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalised.

PyTorch's own takes no convolutions, and no second optimizer for the other weights.
"""

from typing import Any

import torch
from torch import Tensor

from ..modeling.kernels import has_bf16

__all__ = ["Muon"]

_MOMENTUM = 0.95
_NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)] * 5  # The coefficients of each iteration.
_ADAMW_RMS = 0.2  # Updates are scaled to AdamW's usual size, so that one learning rate serves both.


class Muon(torch.optim.AdamW):
    """Muon for the hidden layers' weights, and AdamW for all others. The arguments are AdamW's.

    Args:
        outputs: the weights of the layers that give logits and box deltas, which AdamW updates.
    """

    def __init__(self, *args: Any, outputs: set[Tensor], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._outputs = outputs

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        gradients = {}
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.dim() > 1 and weight.grad is not None and weight not in self._outputs:
                    self._update(weight, weight.grad, group)
                    gradients[weight], weight.grad = weight.grad, None  # Hidden from AdamW.
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:  # AdamW expects a "step" in every state that it restores.
            state |= {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonalized(gradient.lerp(momentum, _MOMENTUM).flatten(1))
        size = group["lr"] * _ADAMW_RMS * max(direction.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction.reshape(weight.shape), alpha=size)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values that are all near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(
        torch.bfloat16 if has_bf16(matrix.device) else matrix.dtype
    )
    x = x / (x.norm() + 1e-7)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
