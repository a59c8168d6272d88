"""Editing the classes in a detector's weights, and in its prototypes.

Shapes: M regions, K classes before the edit, C channels, P the side of a pooled region.
"""

import torch
from torch import Tensor

from ..checkpoint.weights import CLASSIFIER, PER_CLASS, State
from ..methods.prototypes import Prototypes, classify_prototypes
from ..modeling.meta_arch import IncrementalRCNN
from ..modeling.network import Network
from .classes import ClassEdit
from .classifier import fit_classifier, invented_margins, mean_of_groups

__all__ = ["edit_prototypes", "edit_weights"]

_REGIONS = 3000  # The classifier is fitted on about this many, shared equally among the classes.
_BATCH = 128


@torch.no_grad()
def edit_weights(model: IncrementalRCNN, prototypes: Prototypes | None, edit: ClassEdit) -> State:
    """Make the per-class layers of an edited detector.

    Each classifier, of which a cascade has several, is fitted by `fit_classifier`. The rows of box
    regression and of masks are kept, or averaged for a merged class.

    Args:
        model: the detector, on the CPU and in eval mode.
        prototypes: what it remembers of its classes, if anything.
        edit: the change to its classes.

    Returns:
        The tensors that change, by their keys in the checkpoint.
    """
    state, count, edited = model.state_dict(), len(edit.before), {}
    for key, rows in state.items():
        per_class = 4 if "bbox_pred" in key else 1
        if PER_CLASS.fullmatch(key) and len(rows) == per_class * count:  # Or it is class-agnostic.
            edited[key] = mean_of_groups(rows.unflatten(0, (count, -1)), edit.groups).flatten(0, 1)
    layers = [x.removesuffix("bias") for x in state if CLASSIFIER.fullmatch(x) and "bias" in x]
    for stage, layer in enumerate(layers):
        weight, bias = state[f"{layer}weight"], state[f"{layer}bias"]
        margins = _typical_margins(model.runtime().student, stage, weight, prototypes)
        rows = fit_classifier(torch.cat([weight, bias[:, None]], 1), margins, edit.groups)
        edited |= {f"{layer}weight": rows[:, :-1].clone(), f"{layer}bias": rows[:, -1].clone()}
    return edited


def _typical_margins(
    network: Network, stage: int, weight: Tensor, prototypes: Prototypes | None
) -> Tensor:
    """Return (M, K) margins on regions of every class: from its prototypes, or else invented."""
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(_REGIONS) % (len(weight) - 1)
    margins = invented_margins(weight, classes, generator)
    if prototypes is not None:
        for rows in torch.isin(classes, prototypes.classes).nonzero()[:, 0].split(_BATCH):
            pooled = _regions(prototypes, classes[rows], generator)
            logits = classify_prototypes(network, pooled, stage).logits
            margins[rows] = logits[:, :-1] - logits[:, -1:]
    return margins


def _regions(prototypes: Prototypes, classes: Tensor, generator: torch.Generator) -> Tensor:
    """Draw (M, C, P, P) noisy prototypes of (M,) classes.

    Prototypes are clear cases, so half of them are blended with another and dimmed or brightened.
    """
    is_own = (classes[:, None] == prototypes.classes).float()
    own = torch.multinomial(is_own, 1, generator=generator)[:, 0]
    other = torch.randint(len(prototypes.means), own.shape, generator=generator)
    is_hard, blend, gain = torch.rand(3, len(own), 1, 1, 1, generator=generator)
    clear = prototypes.means[own].float()
    hard = torch.lerp(clear, prototypes.means[other].float(), blend / 2) * (0.3 + 0.9 * gain)
    noise = torch.randn(clear.shape, generator=generator)
    noise += torch.randn(
        *clear.shape[:2], 1, 1, generator=generator
    )  # Shared by a channel's cells.
    spreads = prototypes.spreads[own, :, None, None].float()
    return torch.where(is_hard < 0.5, hard, clear) + spreads * noise / 2**0.5


def edit_prototypes(prototypes: Prototypes, edit: ClassEdit) -> Prototypes | None:
    """Renumber the prototypes, and drop those of removed classes. Return None if none is left."""
    moves = torch.tensor([-1 if index is None else index for index in edit.new_indices])
    classes = moves[prototypes.classes]
    kept = classes >= 0
    edited = Prototypes(classes[kept], prototypes.means[kept], prototypes.spreads[kept])
    return edited if kept.any() else None
