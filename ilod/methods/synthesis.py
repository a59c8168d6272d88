"""Prototypes for the old classes that nothing shows, made up from the teacher's own weights.

They start from the mean of the step's labelled objects, and move until the teacher is sure of the
old class. What tells the two apart is then what the teacher knows of that class.
Shapes: M prototypes, S real regions, C channels, P the side of a prototype.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .prototypes import Prototypes

__all__ = ["synthesize"]

_STARTS = 0.5, 0.67, 0.83, 1.0  # From the mean of any region, at 0, to that of the objects.
_STEPS = 10
_DISTANCE = 0.9  # How far a prototype moves, in units of a real region's distance from their mean.
_VARIATION = 0.7  # The teacher must be sure with this much of a real object's own variation added.
_AT_ONCE = 64


def synthesize(
    classify: Callable[[Tensor], Tensor], classes: Sequence[int], objects: Tensor, others: Tensor
) -> Prototypes:
    """Make a few prototypes of each of some old classes.

    Args:
        classify: gives the teacher's logits of (M, C, P, P) features.
        classes: the indices of the classes.
        objects: the (S, C, P, P) features of regions on labelled objects.
        others: those of any regions in the same images.
    """
    objects, others, device = objects.float(), others.float(), objects.device
    labels = torch.tensor(classes, device=device).repeat_interleave(len(_STARTS))
    starts = torch.tensor(_STARTS, device=device).repeat(len(classes)).view(-1, 1, 1, 1)
    means, residuals = (
        torch.lerp(others.mean(0), objects.mean(0), starts),
        objects - objects.mean(0),
    )

    # A plain gradient would find noise that fools the teacher. These matrices turn it towards the
    # ways in which real features vary, over their channels and over their cells.
    centred = torch.cat([objects, others]).flatten(2)
    centred = centred - centred.mean(0)
    by_cell, by_channel = centred.transpose(1, 2).flatten(0, 1), centred.flatten(0, 1)
    channels, cells = _square_root(by_cell.T @ by_cell), by_channel.T @ by_channel
    length = _DISTANCE / _STEPS * centred.flatten(1).norm(dim=1).mean()
    for own, wanted in zip(means.split(_AT_ONCE), labels.split(_AT_ONCE), strict=True):
        for _ in range(_STEPS):
            drawn = torch.randint(len(residuals), wanted.shape, device=device)
            gradient = _margin_gradient(classify, own + _VARIATION * residuals[drawn], wanted)
            direction = (channels @ gradient.flatten(2) @ cells).flatten(1)
            own += length * F.normalize(direction).view_as(own)
    spread = by_cell.square().mean(0).sqrt().expand(len(means), -1)
    return Prototypes(labels, means.bfloat16(), spread.bfloat16())


@torch.enable_grad()
def _margin_gradient(
    classify: Callable[[Tensor], Tensor], points: Tensor, labels: Tensor
) -> Tensor:
    """Return the gradient of each point's log-odds of its label."""
    logits = classify(points.requires_grad_())
    rivals = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1, keepdim=True)
    return torch.autograd.grad((logits.gather(1, labels[:, None]) - rivals).sum(), points)[0]


def _square_root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance.double())
    return (vectors * values.clamp(min=0).sqrt() @ vectors.T).float()
