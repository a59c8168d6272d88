"""Rehearsing the old classes: on noisy prototypes, the student must answer as the teacher does.

Plain noise is easy to tell from a real object. So most prototypes instead get the difference
between a labelled object and the mean of its class, as in FeTrIL (Petit et al., 2023). Patches of
a frozen trunk do not, as such a difference would show its RPN the new object itself.
Shapes: M prototypes, K old and new classes, D embedding channels, C channels, P the side of a
prototype.
"""

import math

import torch
from torch import Tensor, nn

from ..losses import (
    confident_rpn_distillation,
    embedding_distillation,
    teacher_cross_entropy,
    weighted_box_distillation,
)
from ..modeling.iteration import Iteration
from ..modeling.network import Network
from ..modeling.sampling import around_objects
from .mosaic import Mosaic, has_patches
from .prototypes import Prototypes, classify_prototypes, join, pool_for_prototypes, summarize
from .survey import Survey
from .synthesis import synthesize

__all__ = ["Rehearsal"]

_ENOUGH_FOUND = 24  # A class with fewer found objects gets synthesised prototypes too.
_TICKETS = 4096
_PLAIN_SHARE = 0.25  # Of the draws, those that get noise alone.
_REMAINING_NOISE = 0.3  # In the others.
_MOST_OBJECTS = 256  # Of the survey's labelled objects, so many stand for them all.
_AT_ONCE = 64
_RPN_WEIGHT = 0.2  # Beside the terms on the box head.
_MOSAIC_FEATURE_WEIGHT = 2.0  # Beside the terms on the RPN and on the box head.
_MOSAIC_REGIONS = 4  # Of each patch.


class Rehearsal(nn.Module):
    """The prototypes that a step rehearses, and the loss on them.

    Args:
        prototypes: those of the teacher's folder, if it has any.

    Attributes:
        kept: the prototypes of real objects that hold for the student too.
        relabelled: the old classes whose prototypes the step's labels have overruled.
        means: the (M, C, P, P) prototypes that are rehearsed, or None if there are none.
    """

    means: Tensor | None
    spreads: Tensor
    tickets: Tensor  # Each prototype's index, as often as it is to be drawn.
    centres: Tensor | None  # (K, C, P, P): the mean of each labelled class, once it is surveyed.

    def __init__(self, prototypes: Prototypes | None) -> None:
        super().__init__()
        self.stored = self.kept = prototypes
        self.relabelled: set[int] = set()
        for name in "means", "spreads", "tickets", "centres":
            self.register_buffer(name, None, persistent=False)
        if prototypes:
            _, self.means, self.spreads = prototypes
            self.tickets = torch.arange(len(prototypes.means))

    @torch.no_grad()
    def adapt(self, survey: Survey, teacher: Network) -> None:
        """Choose the prototypes by what the step's images show, and how often each is drawn.

        A class that the images label afresh is not rehearsed. Any other class that has no stored
        prototypes gets those of the objects that the teacher has found, and synthesised ones.
        """
        old, device = teacher.model.roi_heads.num_classes, teacher.model.device
        self.relabelled = survey.relabelled
        stored = self.stored and self.stored.without(survey.relabelled)
        lacking = (
            set(range(old)) - survey.relabelled - {*(stored.classes.tolist() if stored else ())}
        )
        self.kept = join([stored, summarize({i: survey.found[i] for i in lacking})])

        labelled = [region for own in survey.labelled.values() for region in own]
        objects, others = (_some(own, device) for own in (labelled or survey.others, survey.others))
        made = None
        if unseen := sorted(i for i in lacking if len(survey.found[i]) < _ENOUGH_FOUND):
            made = synthesize(
                lambda points: classify_prototypes(teacher, points).logits, unseen, objects, others
            )
        self.means = None
        if (every := join([self.kept, made])) is None:
            return
        classes, self.means, self.spreads = (y.to(device) for y in every)

        # Half of the draws go to the classes that the teacher takes the labelled objects for.
        confusion = classify_prototypes(teacher, objects).logits[:, :-1].softmax(1).mean(0)
        weights = ((1 / old + confusion) / classes.bincount(minlength=old))[classes]
        self.tickets = torch.repeat_interleave((_TICKETS * weights / weights.sum()).ceil().long())
        self.centres = self.means.new_zeros(survey.examples.complete.shape[1], *objects.shape[1:])
        for index, own in survey.labelled.items():
            self.centres[index] = torch.stack(own).float().mean(0)

    @torch.no_grad()
    def embeddings(self, survey: Survey, teacher: Network, count: int) -> Tensor:
        """Return the teacher's (count, D) embeddings of noisy prototypes, or none without any."""
        parts = [survey.examples.embedding[:0]]
        if self.means is None or self.centres is None or not count:
            return parts[0]
        centres = self.centres.cpu()
        residuals = [one - centres[i] for i, own in survey.labelled.items() for one in own]
        some = _some(residuals or [0 * centres[0]], self.means.device)
        for drawn in torch.randint(len(some), (count,), device=some.device).split(_AT_ONCE):
            are_patches = has_patches(teacher)
            noisy = self._draw(len(drawn), None if are_patches else some[drawn], are_patches)
            parts.append(classify_prototypes(teacher, noisy).embedding)
        return torch.cat(parts)

    def forward(self, iteration: Iteration, each: int) -> Tensor:
        """Return how far the student is from the teacher, on `each` prototypes for an image."""
        student, teacher, stage = (
            iteration.student.network,
            iteration.teacher.network,
            iteration.stage,
        )
        batch, residuals = iteration.student.batch, None
        if self.centres is not None and not has_patches(student):
            # The gradient reaches the backbone, which must not make all objects look new.
            boxes, classes = around_objects(batch, each)
            regions = pool_for_prototypes(student, batch, boxes, iteration.student.features)
            residuals = regions - self.centres[classes.flatten().clamp(min=0)]
            residuals = torch.where(classes.view(-1, 1, 1, 1) >= 0, residuals, 0)
        noisy = self._draw(each * len(batch.sizes), residuals, has_patches(student))
        if has_patches(student):
            return _rehearse_mosaic(Mosaic(noisy), teacher, student, stage)
        return _rehearse_regions(noisy, teacher, student, stage)

    def _draw(self, count: int, residuals: Tensor | None, are_patches: bool) -> Tensor:
        """Draw prototypes, and vary them by noise and by any (count, C, P, P) `residuals`."""
        assert self.means is not None
        drawn = self.tickets[torch.randint(len(self.tickets), (count,), device=self.means.device)]
        means, spreads = self.means[drawn].float(), self.spreads[drawn, :, None, None]
        noise = torch.randn_like(means)
        if (
            are_patches
        ):  # Half of the noise is shared by a patch's cells, or its mean would never vary.
            noise = (noise + torch.randn_like(spreads)) / math.sqrt(2)
        noise *= spreads
        if residuals is None:
            return means + noise
        has_none = ~residuals.flatten(1).any(1)
        is_plain = (torch.rand(count, device=means.device) < _PLAIN_SHARE) | has_none
        varied = _REMAINING_NOISE * noise + residuals
        return means + torch.where(is_plain.view(-1, 1, 1, 1), noise, varied)


def _some(regions: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(regions[:: math.ceil(len(regions) / _MOST_OBJECTS)]).to(device)


def _rehearse_regions(pooled: Tensor, teacher: Network, student: Network, stage: int) -> Tensor:
    """Compare the two models' box heads and RPNs on (M, C, P, P) pooled regions."""
    old = classify_prototypes(teacher, pooled.detach(), stage)
    new = classify_prototypes(student, pooled, stage)
    loss = teacher_cross_entropy(old.logits, new.logits)
    loss = loss + embedding_distillation(old.embedding, new.embedding)
    loss = (loss + weighted_box_distillation(old.logits, old.deltas, new.deltas)).mean()
    if teacher.rpn_head is None or student.rpn_head is None or stage > 0:
        return loss
    if not set(student.box_heads[0].in_features) <= set(student.rpn.in_features):
        return loss
    # A region is pooled from the maps that the RPN reads, so it can stand in for a small one.
    maps = [pooled.detach().to(student.kernels.dtype, memory_format=torch.channels_last)]
    outputs = *teacher.rpn_head(maps), *student.rpn_head(maps)
    return loss + _RPN_WEIGHT * confident_rpn_distillation(*(levels[0] for levels in outputs))


def _rehearse_mosaic(mosaic: Mosaic, teacher: Network, student: Network, stage: int) -> Tensor:
    """Compare the two models' box heads, feature maps and RPNs on a mosaic of prototypes."""
    old_maps, new_maps = mosaic.features(teacher), mosaic.features(student)
    boxes = mosaic.boxes(student, jittered=_MOSAIC_REGIONS)
    old, new = teacher.box_heads[stage](old_maps, boxes), student.box_heads[stage](new_maps, boxes)
    drift = embedding_distillation(old.embedding, new.embedding)
    loss = (teacher_cross_entropy(old.logits, new.logits) + drift).mean()
    if teacher.rpn_head is None or student.rpn_head is None:
        return loss
    old_levels, new_levels = (
        [x[name] for name in student.rpn.in_features] for x in (old_maps, new_maps)
    )
    for before, after in zip(old_levels, new_levels, strict=True):
        drift = embedding_distillation(before.movedim(1, -1), after.movedim(1, -1))
        loss = loss + _MOSAIC_FEATURE_WEIGHT * drift.mean()
    outputs = *teacher.rpn_head(old_levels), *student.rpn_head(new_levels)
    return loss + confident_rpn_distillation(*(torch.cat(levels, 1) for levels in outputs))
