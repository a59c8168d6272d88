"""The methods' losses, as pure functions.

The first three are those of Faster ILOD (Peng, Zhao and Lovell, 2020), and the two "unbiased" ones
are those of MMA (Cermelli et al., 2022).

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
    "confident_rpn_distillation",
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
    """Faster ILOD's equation 1: how far the student's centred activations fall below the teacher's.

    Args:
        teacher, student: an (N, C, H, W) feature map for each level.
        masks: (N, H, W) flags for each level.

    Returns:
        A scalar, summed over the levels.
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
    """Faster ILOD's equation 2: the teacher's objectness is a lower bound for the student's.

    Args:
        teacher_logits, student_logits: (N, A) objectness logits for each level.
        teacher_deltas, student_deltas: (N, A, 4) box deltas for each level.
        masks: (N, A) flags for each level.
        threshold: box deltas count where the teacher's logit leads by more than this.

    Returns:
        A scalar, averaged over the levels.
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
    """Faster ILOD's equation 3: the squared error of the old classes' logits and box deltas.

    Each model's logits are centred over all its own columns, new classes included. Every argument
    may also have a leading N.

    Args:
        teacher_logits, student_logits: (R, O + 1) and (R, K + 1).
        teacher_deltas, student_deltas: (R, 4O) and (R, 4K).
        mask: (R,) flags.

    Returns:
        A scalar.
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
    """MMA's unbiased distillation: a cross-entropy in which new classes count as background.

    The arguments, the box term and the result are those of `roi_distillation`.
    """
    old = teacher_logits.shape[-1] - 1
    log_p = _precise(student_logits).log_softmax(-1)
    merged = torch.cat([log_p[..., :old], log_p[..., old:].logsumexp(-1, keepdim=True)], -1)
    error = -(_probabilities(teacher_logits) * merged).mean(-1)
    return _with_box_error(error, teacher_deltas, student_deltas, mask)


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, num_old: int) -> Tensor:
    """MMA's unbiased cross-entropy: on background, an old class is as right an answer.

    Args:
        logits: (..., K + 1).
        labels: (...) classes, with K for background.
        num_old: O.

    Returns:
        The (...) loss of each region.
    """
    log_p = _precise(logits).log_softmax(-1)
    unlabelled = torch.cat([log_p[..., :num_old], log_p[..., -1:]], -1).logsumexp(-1)
    own = log_p.gather(-1, labels[..., None])[..., 0]
    return -torch.where(labels == logits.shape[-1] - 1, unlabelled, own)


def teacher_cross_entropy(
    teacher_logits: Tensor, student_logits: Tensor, complete: Tensor | None = None
) -> Tensor:
    """The cross-entropy with the teacher's distribution, on regions that match no labelled box.

    Such a region is of no class that is completely labelled, so the teacher's belief in one goes to
    background. It may be of a new class that is not, so that counts as background in the student.

    Args:
        teacher_logits, student_logits: (..., O + 1) and (..., K + 1).
        complete: (..., K) flags for the completely labelled classes; by default the new ones.

    Returns:
        The (...) loss of each region.
    """
    log_p, q = _precise(student_logits).log_softmax(-1), _probabilities(teacher_logits)[..., :-1]
    old, log_background = q.shape[-1], log_p[..., -1]
    if complete is not None:
        q = q * ~complete[..., :old]
        is_excluded = F.pad(complete[..., old:], (0, 1))
        log_background = log_p[..., old:].masked_fill(is_excluded, -torch.inf).logsumexp(-1)
    return -(q * log_p[..., :old]).sum(-1) - (1 - q.sum(-1)) * log_background


def weighted_box_distillation(
    teacher_logits: Tensor, teacher_deltas: Tensor, student_deltas: Tensor
) -> Tensor:
    """The L1 gap of each old class's box deltas, weighted by the teacher's probability of it.

    Args:
        teacher_logits: (..., O + 1).
        teacher_deltas, student_deltas: (..., 4O) and (..., 4K).

    Returns:
        The (...) loss of each region.
    """
    gap = _gap(teacher_deltas, student_deltas[..., : teacher_deltas.shape[-1]], None)
    by_class = gap.abs().unflatten(-1, (-1, 4)).sum(-1)
    return (by_class * _probabilities(teacher_logits)[..., :-1]).sum(-1)


def embedding_distillation(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the (...) squared gaps of (..., D) embeddings, over the teacher's squared norms."""
    norm = _precise(teacher.detach()).square().sum(-1).clamp(min=1e-3)
    return _gap(teacher, student, None).square().sum(-1) / norm


def confident_rpn_distillation(
    teacher_logits: Tensor, teacher_deltas: Tensor, student_logits: Tensor, student_deltas: Tensor
) -> Tensor:
    """The gaps in objectness and box deltas, averaged with the teacher's objectness as weights.

    Args:
        teacher_logits, student_logits: (N, A).
        teacher_deltas, student_deltas: (N, A, 4).

    Returns:
        A scalar.
    """
    weights = _precise(teacher_logits.detach()).sigmoid()
    error = _gap(teacher_logits, student_logits, None).square()
    error = error + _gap(teacher_deltas, student_deltas, None).abs().sum(-1)
    return (weights * error).sum() / weights.sum().clamp(min=1e-6)


def mask_distillation(teacher: Tensor, student: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean KL divergence of the old classes' pixels, for (N, R, O or K, M, M) logits."""
    teacher, student = _precise(teacher.detach()), _precise(student[:, :, : teacher.shape[2]])
    divergence = F.softplus(student) - F.softplus(teacher) + teacher.sigmoid() * (teacher - student)
    return _image_means(divergence.mean((2, 3, 4)), mask).mean()


def keypoint_distillation(teacher: Tensor, student: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean KL divergence of each keypoint's place, for (N, R, J, M, M) logits."""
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
