"""Fitting the output layers to a survey directly, before any gradient step.

While the rest of the model is the teacher, those layers are logistic and linear regressions on its
features. Shapes: M regions or cells, D channels, J rows of a layer, K old and new classes.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor

from ..losses import teacher_cross_entropy
from .survey import Cells, Examples

__all__ = ["solve_predictor", "solve_rpn"]

_ITERATIONS = 25  # Of L-BFGS.
# The penalties are on the squared change, beside the summed loss.
_CLASS_PENALTY, _BOX_PENALTY, _OBJECTNESS_PENALTY, _ANCHOR_PENALTY = 10.0, 300.0, 2.0, 1000.0
_PENALTY_PER_REGION = 8e-4  # Added to the first, as an image's regions are far from independent.
_REHEARSED_SHARE = 0.3  # The weight of all the rehearsed regions, beside that of all real ones.
_POSITIVE_WEIGHT = 3.0  # Of an anchor on a labelled object, since the box head can still reject it.
_BELIEVED_LOGIT = -1.0
_WHITENED = 8192  # So many of the inputs are enough to estimate their second moments.


@torch.no_grad()
def solve_rpn(head: Any, cells: Cells) -> None:
    """Fit a `StandardRPNHead`'s outputs, unless they are frozen, so that it proposes the objects.

    Away from those it must answer as it did. An RPN has learnt the objects of other classes as
    background, and would propose only about half of the small ones.
    """
    if not head.objectness_logits.weight.requires_grad:
        return
    hidden = cells.hidden.float()
    regression = _Regression(hidden)
    logits, deltas = (
        F.linear(hidden, layer.weight.flatten(1), layer.bias)
        for layer in (head.objectness_logits, head.anchor_deltas)
    )
    wanted = torch.where(cells.positive, 1, logits.sigmoid())
    weights = torch.where(cells.positive, _POSITIVE_WEIGHT, cells.negative.float())

    def loss(change: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits + change, wanted, weights, reduction="sum")

    change = regression.fit(loss, logits.shape[1], _OBJECTNESS_PENALTY)
    _add(head.objectness_logits, slice(None), change)

    # The anchors that the teacher believes in, away from the labels, are on old objects.
    errors = torch.where(cells.near[..., None], cells.deltas - deltas.view_as(cells.deltas), 0)
    counted = cells.near | cells.negative & (logits > _BELIEVED_LOGIT)
    changes = [
        regression.least_squares(hidden[own], error[own], _ANCHOR_PENALTY)
        for own, error in zip(counted.T, errors.unbind(1), strict=True)
    ]
    _add(head.anchor_deltas, slice(None), torch.cat(changes, 1))


@torch.no_grad()
def solve_predictor(
    student: Any,
    teacher: Any,
    examples: Examples,
    rehearsed: Tensor,
    labelled_iou: float,
    relabelled: Collection[int] = (),
) -> None:
    """Move the new classes' rows to where `completion`'s losses on some regions are least.

    A predictor that is frozen, or that computes anything but two linear layers, is left alone.

    Args:
        student, teacher: each model's `FastRCNNOutputLayers`.
        examples: real regions.
        rehearsed: the teacher's (M', D) embeddings of noisy prototypes, of which there may be none.
        labelled_iou: from this IoU a region takes its label, and below it the teacher's belief.
        relabelled: old classes whose rows of the classifier are fitted too.
    """
    is_linear = type(student).forward is FastRCNNOutputLayers.forward
    old, count, real = teacher.num_classes, student.num_classes, len(examples.iou)
    rows = [*sorted(relabelled), *range(old, count)]
    if not (is_linear and student.cls_score.weight.requires_grad and rows and real):
        return
    embedding = torch.cat([examples.embedding, rehearsed])
    regression, columns = _Regression(embedding), torch.tensor(rows, device=embedding.device)
    logits, beliefs = student.cls_score(embedding), teacher.cls_score(embedding)

    def loss(change: Tensor) -> Tensor:
        moved = logits.index_add(1, columns, change)
        hard = F.cross_entropy(moved[:real], examples.classes, reduction="none")
        soft = teacher_cross_entropy(beliefs[:real], moved[:real], examples.complete)
        rehearsal = teacher_cross_entropy(beliefs[real:], moved[real:]).sum()
        total = torch.where(examples.iou >= labelled_iou, hard, soft).sum()
        return total + _REHEARSED_SHARE * real / max(len(rehearsed), 1) * rehearsal

    penalty = _CLASS_PENALTY + _PENALTY_PER_REGION * real
    _add(student.cls_score, rows, regression.fit(loss, len(rows), penalty))

    if count > old and student.bbox_pred.out_features == 4 * count:  # Or else all share its rows.
        # The new classes get one correction, as most have too few objects for their own.
        is_new = (examples.classes >= old) & (examples.classes < count)
        own = examples.embedding[is_new]
        error = examples.deltas[is_new] - student.bbox_pred(own)[:, -4:]
        change = regression.least_squares(own, error, _BOX_PENALTY)
        _add(student.bbox_pred, slice(4 * old, None), change.repeat(1, count - old))


class _Regression:
    """Finds (D + 1, J) changes of a linear layer that reads (M, D) inputs, with its bias last.

    It works in a basis that evens out the inputs' strong directions. L-BFGS then needs few
    iterations, and a penalty means the same for any model's features.
    """

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs
        some = F.pad(inputs[:: len(inputs) // _WHITENED + 1], (0, 1), value=1.0)
        moments = (some.T @ some / len(some)).double()
        moments.diagonal().add_(moments.diagonal().mean())
        identity = torch.eye(len(moments), dtype=moments.dtype, device=moments.device)
        lower = torch.linalg.cholesky(moments)
        self.basis = torch.linalg.solve_triangular(lower, identity, upper=False).T.float()

    def fit(self, loss: Callable[[Tensor], Tensor], rows: int, penalty: float) -> Tensor:
        """Minimise a summed `loss`, which is given the (M, J) change of the layer's outputs."""
        change = self.basis.new_zeros(len(self.basis), rows).requires_grad_()
        optimizer = torch.optim.LBFGS([change], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            weights = self.basis @ change
            total = loss(torch.addmm(weights[-1], self.inputs, weights[:-1]))
            total = (total + penalty * change.square().sum()) / len(self.inputs)
            total.backward()
            return total

        optimizer.step(closure)
        return self.basis @ change

    def least_squares(self, inputs: Tensor, wanted: Tensor, penalty: float) -> Tensor:
        """Fit the change of the outputs on other (M', D) inputs to (M', J) values."""
        own = F.pad(inputs, (0, 1), value=1.0) @ self.basis
        moments = own.T @ own
        moments.diagonal().add_(penalty)
        return self.basis @ torch.linalg.solve(moments, own.T @ wanted)


def _add(layer: Any, rows: slice | list[int], change: Tensor) -> None:
    layer.weight[rows] += change[:-1].T.reshape(-1, *layer.weight.shape[1:])
    layer.bias[rows] += change[-1]
