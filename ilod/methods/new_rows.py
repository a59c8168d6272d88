"""Fitting the new classes' rows of the box predictor directly, before any gradient step.

While the rest of the model is the teacher, they are a logistic and a linear regression on its
embeddings. Shapes: M regions, D embedding channels, O old classes, K old and new classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor, nn

from ..losses import teacher_cross_entropy
from .survey import Examples

__all__ = ["solve_new_rows"]

_ITERATIONS = 40  # Of L-BFGS.
_CLASS_PENALTY, _BOX_PENALTY = (
    10.0,
    300.0,
)  # On the squared change, beside the regions' summed loss.
_REHEARSED_SHARE = 0.5  # The weight of all the rehearsed regions, beside that of all the real ones.


@torch.no_grad()
def solve_new_rows(
    student: Any, teacher: Any, examples: Examples, rehearsed: Tensor, labelled_iou: float
) -> None:
    """Move the new classes' rows to where `completion`'s losses on some regions are least.

    A predictor that is frozen, or that computes anything but two linear layers, is left alone.

    Args:
        student, teacher: each model's `FastRCNNOutputLayers`.
        examples: real regions.
        rehearsed: the teacher's (M', D) embeddings of noisy prototypes, of which there may be none.
        labelled_iou: from this IoU a region takes its label, and below it the teacher's belief.
    """
    is_linear = type(student).forward is FastRCNNOutputLayers.forward
    if not (is_linear and student.cls_score.weight.requires_grad and len(examples.iou)):
        return
    embedding = torch.cat([examples.embedding, rehearsed])
    inputs, to_weights = _whitened(F.pad(embedding, (0, 1), value=1.0))
    logits = student.cls_score(embedding), teacher.cls_score(embedding)
    old, count = teacher.num_classes, student.num_classes
    change = _fit_classes(inputs, *logits, examples, examples.iou >= labelled_iou)
    _add(student.cls_score, slice(old, count), to_weights @ change)

    if student.bbox_pred.out_features == 4 * count:  # Or else the old classes share its rows.
        # The new classes get one correction, as most have too few objects for their own.
        is_new = (examples.classes >= old) & (examples.classes < count)
        own = inputs[: len(is_new)][is_new]
        error = examples.deltas[is_new] - student.bbox_pred(examples.embedding[is_new])[:, -4:]
        penalty = _BOX_PENALTY * torch.eye(own.shape[1], device=own.device)
        change = to_weights @ torch.linalg.solve(own.T @ own + penalty, own.T @ error)
        _add(student.bbox_pred, slice(4 * old, None), change.repeat(1, count - old))


def _fit_classes(
    inputs: Tensor, logits: Tensor, teacher_logits: Tensor, examples: Examples, labelled: Tensor
) -> Tensor:
    """Return the (D + 1, K - O) change of the classifier. The real regions are the first inputs."""
    real, old = len(labelled), teacher_logits.shape[1] - 1
    change = inputs.new_zeros(inputs.shape[1], logits.shape[1] - old - 1).requires_grad_()
    optimizer = torch.optim.LBFGS([change], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        moved = logits + F.pad(inputs @ change, (old, 1))
        hard = F.cross_entropy(moved[:real], examples.classes, reduction="none")
        soft = teacher_cross_entropy(teacher_logits[:real], moved[:real], examples.complete)
        total = torch.where(labelled, hard, soft).mean()
        total = total + _CLASS_PENALTY / real * change.square().sum()
        if len(inputs) > real:
            rehearsal = teacher_cross_entropy(teacher_logits[real:], moved[real:])
            total = total + _REHEARSED_SHARE * rehearsal.mean()
        total.backward()
        return total

    optimizer.step(loss)
    return change


def _whitened(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Even out the (M, D) inputs' strong directions. Return them, and the matrix that does so.

    L-BFGS then needs few iterations, and a penalty means the same for any model's embeddings.
    """
    moments = (inputs.T @ inputs / len(inputs)).double()
    moments.diagonal().add_(moments.diagonal().mean())
    identity = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
    lower = torch.linalg.cholesky(moments)
    matrix = torch.linalg.solve_triangular(lower, identity, upper=False).T.float()
    return inputs @ matrix, matrix


def _add(layer: nn.Linear, rows: slice, change: Tensor) -> None:
    layer.weight[rows] += change[:-1].T
    layer.bias[rows] += change[-1]
