"""A linear classifier over fewer classes that scores as the original did.

Deleting a class's row is not enough. The softmax hands its share to the runner-up, so a model
without "cat" calls cats dogs. Nor does the mean of two rows detect both classes. The exact answer,
a log-sum-exp of logits, is not linear, so the new rows can only be fitted to it, as combinations of
the old rows. Where a class's scores need no correction, a penalty keeps its row as it was.

Shapes: M regions, K classes before the edit and J after it, D channels.
A *margin* is a class's logit minus the background's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["fit_classifier", "invented_margins", "mean_of_groups"]

_SCALE = 3.0  # The typical spread of a margin.
_PENALTY = 1e-3
_MERGED_PENALTY = 0.1  # A merged row has to change, so it pays this share of the penalty.
_ITERATIONS = 60
# In invented regions: the margin of an absent class, its noise, and the range of the present one's.
_ABSENT, _NOISE, _PRESENT = -7.0, 2.5, (-4.0, 7.0)
_SHARED = 0.2  # The correlation of two unrelated classes' margins, since both are objects.


def mean_of_groups(rows: Tensor, groups: list[list[int]]) -> Tensor:
    """Average (K, ...) per-class values into (J, ...) ones."""
    return torch.stack([rows[group].mean(0) for group in groups])


def invented_margins(weight: Tensor, classes: Tensor, generator: torch.Generator) -> Tensor:
    """Guess the margins of regions that show a class, from how alike the classifier's rows are.

    Args:
        weight: the classifier's (K + 1, D) weight, background last.
        classes: (M,) the class that each region shows, more or less clearly.
        generator: the source of randomness.

    Returns:
        (M, K) margins.
    """
    count = len(weight) - 1
    directions = F.normalize(weight[:-1] - weight[:-1].mean(0))
    # Centred rows that have nothing in common have a cosine of -1 / (K - 1).
    likeness = ((count - 1) * directions @ directions.T + 1) / count
    correlation = _SHARED + (1 - _SHARED) * likeness
    root = torch.linalg.cholesky(correlation + 1e-3 * torch.eye(count))
    present = torch.empty(len(classes), 1).uniform_(*_PRESENT, generator=generator)
    noise = _NOISE * torch.randn(len(classes), count, generator=generator) @ root.T
    return _ABSENT + (present - _ABSENT) * correlation[classes] + noise


@torch.enable_grad()
def fit_classifier(rows: Tensor, margins: Tensor, groups: list[list[int]]) -> Tensor:
    """Fit the classifier of an edited model.

    Args:
        rows: the original's (K + 1, D + 1) weight with the bias as its last column.
        margins: (M, K) the original's margins on typical regions of every class.
        groups: the original classes that make up each of the J new ones. A class that is in none
            becomes background.

    Returns:
        (J + 1, D + 1) rows, whose last is the original's background.
    """
    original = F.pad(margins, (0, 1)).softmax(1)
    wanted = torch.stack([original[:, group].sum(1) for group in groups], 1)
    start, centre = mean_of_groups(margins.T, groups).T, margins.mean(0)
    inputs = F.pad((margins - centre) / _SCALE, (0, 1), value=1)  # (M, K + 1)
    penalty = _PENALTY * torch.tensor([_MERGED_PENALTY if len(x) > 1 else 1 for x in groups])

    change = torch.zeros(len(groups), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        scores = F.pad(start + inputs @ change.T, (0, 1)).softmax(1)[:, :-1]
        size = change.square().sum(1)  # Its root is a group lasso, which leaves most rows alone.
        total = (scores - wanted).square().sum(1).mean() + penalty @ (size + (size + 1e-3).sqrt())
        total.backward()
        return total

    optimizer.step(loss)
    mixture, offset = change.detach()[:, :-1] / _SCALE, change.detach()[:, -1]
    fitted = mean_of_groups(rows, groups) + mixture @ (rows[:-1] - rows[-1])
    fitted[:, -1] += offset - mixture @ centre
    return torch.cat([fitted, rows[-1:]])
