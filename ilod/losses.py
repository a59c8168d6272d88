"""The methods' losses, as pure functions. The first three are those of Faster ILOD (Peng, Zhao
and Lovell, 2020), and the two "unbiased" ones those of MMA (Cermelli et al., 2022).

Shapes: N images, C channels, A anchors, R regions, O old classes, K old and new classes.
Logits are raw, with background in the last column. Masks are True on real entries and False on
padding. A scalar loss is the mean of its per-image values. None gives the teacher a gradient.
Where a paper's text is loose, the formulas are those of the authors' released code.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "embedding_distillation",
    "feature_distillation",
    "keypoint_distillation",
    "mask_distillation",
    "roi_distillation",
    "rpn_distillation",
    "teacher_cross_entropy",
    "unbiased_cross_entropy",
    "unbiased_roi_distillation",
    "weighted_box_distillation",
]


def feature_distillation(
    teacher: Sequence[Tensor], student: Sequence[Tensor], masks: Sequence[Tensor] | None = None
) -> Tensor:
    """Equation 1: how far the student's centred activations fall below the teacher's.

    Takes an (N, C, H, W) map and an (N, H, W) mask per level. Levels are summed.
    """
    levels = []
    for level, (old, new) in enumerate(zip(teacher, student, strict=True)):
        mask = None if masks is None else masks[level]
        # The gap between two centred maps is the centred gap between the maps.
        gap = _gap(old.movedim(1, -1), new.movedim(1, -1), mask)
        centre = _image_means(gap.mean(-1), mask)
        shortfall = (gap - centre.view(-1, 1, 1, 1)).relu_()
        levels.append(_image_means(shortfall.mean(-1), mask).mean())
    return torch.stack(levels).sum()


def rpn_distillation(
    teacher_logits: Sequence[Tensor],
    teacher_deltas: Sequence[Tensor],
    student_logits: Sequence[Tensor],
    student_deltas: Sequence[Tensor],
    masks: Sequence[Tensor] | None = None,
    threshold: float = 0.1,
) -> Tensor:
    """Equation 2: the teacher's objectness is a lower bound for the student's.

    Takes (N, A) logits, (N, A, 4) deltas and an (N, A) mask per level. Box deltas count where the
    teacher's logit leads by more than `threshold`. Levels are averaged.
    """
    outputs = zip(teacher_logits, teacher_deltas, student_logits, student_deltas, strict=True)
    levels = []
    for level, (old_logits, old_deltas, logits, deltas) in enumerate(outputs):
        mask = None if masks is None else masks[level]
        lead = _gap(old_logits, logits, mask)
        distance = _gap(old_deltas, deltas, lead > threshold).square().sum(-1)
        levels.append(_image_means(lead.relu().square() + distance, mask).mean())
    return torch.stack(levels).mean()


def roi_distillation(
    teacher_logits: Tensor,
    teacher_deltas: Tensor,
    student_logits: Tensor,
    student_deltas: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Equation 3: squared error of the old classes' centred logits and box deltas.

    Takes (R, O+1), (R, 4O), (R, K+1), (R, 4K) and an (R,) mask for one image, or the same with a
    leading N. Each model's logits are centred over all its own columns, new classes included.
    """
    old = teacher_logits.shape[-1] - 1
    centred = _centred(student_logits)
    known = torch.cat([centred[..., :old], centred[..., -1:]], -1)
    error = _gap(_centred(teacher_logits), known, mask).square().mean(-1)
    return _with_box_error(error, teacher_deltas, student_deltas, mask)


def unbiased_roi_distillation(
    teacher_logits: Tensor,
    teacher_deltas: Tensor,
    student_logits: Tensor,
    student_deltas: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """As `roi_distillation`, but a cross-entropy in which new classes count as background."""
    old = teacher_logits.shape[-1] - 1
    log_p = _precise(student_logits).log_softmax(-1)
    merged = torch.cat([log_p[..., :old], log_p[..., old:].logsumexp(-1, keepdim=True)], -1)
    error = -(_probabilities(teacher_logits) * merged).mean(-1)
    return _with_box_error(error, teacher_deltas, student_deltas, mask)


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, num_old: int) -> Tensor:
    """Per region, of (..., K+1) logits. An old class is as right as background for label K."""
    log_p = _precise(logits).log_softmax(-1)
    unlabelled = torch.cat([log_p[..., :num_old], log_p[..., -1:]], -1).logsumexp(-1)
    own = log_p.gather(-1, labels[..., None])[..., 0]
    return -torch.where(labels == logits.shape[-1] - 1, unlabelled, own)


def teacher_cross_entropy(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Per region: against the teacher's distribution, which leaves nothing for new classes."""
    log_p, q = _precise(student_logits).log_softmax(-1), _probabilities(teacher_logits)
    return -(q[..., :-1] * log_p[..., : q.shape[-1] - 1]).sum(-1) - q[..., -1] * log_p[..., -1]


def weighted_box_distillation(
    teacher_logits: Tensor, teacher_deltas: Tensor, student_deltas: Tensor
) -> Tensor:
    """Per region: the L1 gap of each old class's deltas, weighted by the teacher's probability."""
    gap = _gap(teacher_deltas, student_deltas[..., : teacher_deltas.shape[-1]], None)
    by_class = gap.abs().unflatten(-1, (-1, 4)).sum(-1)
    return (by_class * _probabilities(teacher_logits)[..., :-1]).sum(-1)


def embedding_distillation(teacher: Tensor, student: Tensor) -> Tensor:
    """Per region: the squared gap of two (..., D) embeddings, over the teacher's squared norm."""
    norm = _precise(teacher.detach()).square().sum(-1).clamp(min=1e-3)
    return _gap(teacher, student, None).square().sum(-1) / norm


def mask_distillation(teacher: Tensor, student: Tensor, mask: Tensor | None = None) -> Tensor:
    """The KL divergence of the old classes' pixels, for (N, R, O or K, M, M) logits."""
    teacher, student = _precise(teacher.detach()), _precise(student[:, :, : teacher.shape[2]])
    divergence = F.softplus(student) - F.softplus(teacher) + teacher.sigmoid() * (teacher - student)
    return _image_means(divergence.mean((2, 3, 4)), mask).mean()


def keypoint_distillation(teacher: Tensor, student: Tensor, mask: Tensor | None = None) -> Tensor:
    """The KL divergence of each keypoint's place, for (N, R, J, M, M) logits."""
    old, new = (_precise(x).flatten(3).log_softmax(-1) for x in (teacher.detach(), student))
    return _image_means((old.exp() * (old - new)).sum(-1).mean(-1), mask).mean()


def _with_box_error(error: Tensor, teacher: Tensor, student: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of each region's `error` plus its mean squared distance of old classes' deltas."""
    error = error + 4 * _gap(teacher, student[..., : teacher.shape[-1]], mask).square().mean(-1)
    return _image_means(
        torch.atleast_2d(error), None if mask is None else torch.atleast_2d(mask)
    ).mean()


def _probabilities(teacher_logits: Tensor) -> Tensor:
    return _precise(teacher_logits.detach()).softmax(-1)


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _centred(logits: Tensor) -> Tensor:
    logits = _precise(logits)
    return logits - logits.mean(-1, keepdim=True)


def _gap(teacher: Tensor, student: Tensor, mask: Tensor | None) -> Tensor:
    """Teacher minus student, and zero where `mask`, which spans the leading axes, is False."""
    gap = _precise(teacher.detach()) - student
    if mask is None:
        return gap
    return torch.where(mask if mask.dim() == gap.dim() else mask[..., None], gap, 0)


def _image_means(values: Tensor, mask: Tensor | None) -> Tensor:
    """The (N,) means of each image's real entries; zero for an image that has none."""
    values = values.flatten(1)
    if mask is None:
        return values.sum(1) / max(values.shape[1], 1)
    mask = mask.flatten(1)
    return torch.where(mask, values, 0).sum(1) / mask.sum(1).clamp(min=1)
