"""Rehearsing the old classes: on noisy prototypes, the student must answer as the teacher does.

Plain noise is easy to tell from a real object. So most draws are labelled objects, moved by the
difference between a prototype and the mean of their class, as in FeTrIL (Petit et al., 2023).
Patches of a frozen trunk only get noise, or else they would show its RPN the new object itself.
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
_RPN_WEIGHT = 0.6  # Beside the terms on the box head.
_MOSAIC_FEATURE_WEIGHT = 2.0  # Beside the terms on the RPN and on the box head.
_MOSAIC_REGIONS = 4  # Of each patch.


class Rehearsal(nn.Module):
    """The prototypes that a step rehearses, and the loss on them.

    Args:
        prototypes: those of the teacher's folder, if it has any.
        least_shift: an object goes between this share and all of the way to a prototype.

    Attributes:
        kept: the prototypes of real objects that hold for the student too.
        relabelled: the old classes whose prototypes the step's labels have overruled.
        means: the (M, C, P, P) prototypes that are rehearsed, or None if there are none.
    """

    means: Tensor | None
    spreads: Tensor
    tickets: Tensor  # Each prototype's index, as often as it is to be drawn.
    centres: Tensor | None  # (K, C, P, P): the mean of each labelled class, once it is surveyed.

    def __init__(self, prototypes: Prototypes | None, least_shift: float = 1.0) -> None:
        super().__init__()
        self.least_shift = least_shift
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

        # Half of the draws go to the classes that the teacher takes the labelled objects for. A
        # mosaic has too few patches to spare, and real ones tell look-alikes apart without that.
        shares = torch.full((old,), 1 / old, device=device)
        if made or not has_patches(teacher):
            shares += classify_prototypes(teacher, objects).logits[:, :-1].softmax(1).mean(0)
        weights = (shares / classes.bincount(minlength=old))[classes]
        self.tickets = torch.repeat_interleave((_TICKETS * weights / weights.sum()).ceil().long())
        self.centres = self.means.new_zeros(survey.examples.complete.shape[1], *objects.shape[1:])
        for index, own in survey.labelled.items():
            self.centres[index] = torch.stack(own).float().mean(0)

    @torch.no_grad()
    def embeddings(self, survey: Survey, teacher: Network, count: int) -> Tensor:
        """Return the teacher's (count, D) embeddings of noisy prototypes, or none without any."""
        parts = [survey.examples.embedding[:0]]
        if self.means is None or not count or not survey.labelled:
            return parts[0]
        device = self.means.device
        objects = [(index, one) for index, own in survey.labelled.items() for one in own]
        for drawn in torch.randint(len(objects), (count,), device=device).split(_AT_ONCE):
            classes, regions = zip(*(objects[i] for i in drawn.tolist()), strict=True)
            real = torch.stack(regions).to(device), torch.tensor(classes, device=device)
            noisy = self._patches(len(drawn)) if has_patches(teacher) else self._regions(*real)
            parts.append(classify_prototypes(teacher, noisy).embedding)
        return torch.cat(parts)

    def forward(self, iteration: Iteration, each: int, rpn_weight: float = 1.0) -> Tensor:
        """Return how far the student is from the teacher, on `each` prototypes for an image.

        `rpn_weight` is a factor on the part of an RPN that reads pooled regions.
        """
        batch, count = iteration.student.batch, each * len(iteration.student.batch.sizes)
        models = iteration.teacher.network, iteration.student.network
        if has_patches(models[1]):
            return _rehearse_mosaic(Mosaic(self._patches(count)), *models, iteration.stage)
        if self.centres is None:
            pooled = torch.add(*self._draw(count))
        else:  # The gradient reaches the backbone, which must not make all objects look new.
            boxes, classes = around_objects(batch, each)
            regions = pool_for_prototypes(models[1], batch, boxes, iteration.student.features)
            pooled = self._regions(regions, classes.flatten())
        return _rehearse_regions(pooled, *models, iteration.stage, rpn_weight)

    def _draw(self, count: int, shared: bool = False) -> tuple[Tensor, Tensor]:
        """Draw (count, C, P, P) prototypes and noise, of which cells may have half `shared`."""
        assert self.means is not None
        drawn = self.tickets[torch.randint(len(self.tickets), (count,), device=self.means.device)]
        means, spreads = self.means[drawn].float(), self.spreads[drawn, :, None, None]
        noise = torch.randn_like(means)
        if shared:
            noise = (noise + torch.randn_like(spreads)) / math.sqrt(2)
        return means, spreads * noise

    def _patches(self, count: int) -> Tensor:
        return torch.add(*self._draw(count, shared=True))  # Or a patch's mean would never vary.

    def _regions(self, objects: Tensor, classes: Tensor) -> Tensor:
        """Move (M, C, P, P) labelled objects, of (M,) classes or PADDING, towards prototypes."""
        assert self.centres is not None
        means, noise = self._draw(len(classes))
        way, chance = torch.rand(2, len(classes), 1, 1, 1, device=means.device)
        way = self.least_shift + (1 - self.least_shift) * way
        shift = way * (means - self.centres[classes.clamp(min=0)])
        is_plain = (chance < _PLAIN_SHARE) | (classes < 0).view(-1, 1, 1, 1)
        return torch.where(is_plain, means + noise, objects + shift + _REMAINING_NOISE * noise)


def _some(regions: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(regions[:: math.ceil(len(regions) / _MOST_OBJECTS)]).to(device)


def _rehearse_regions(
    pooled: Tensor, teacher: Network, student: Network, stage: int, rpn_weight: float
) -> Tensor:
    """Compare the two models' box heads and RPNs on (M, C, P, P) pooled regions."""
    old = classify_prototypes(teacher, pooled.detach(), stage)
    new = classify_prototypes(student, pooled, stage)
    loss = teacher_cross_entropy(old.logits, new.logits)
    loss = loss + embedding_distillation(old.embedding, new.embedding)
    loss = (loss + weighted_box_distillation(old.logits, old.deltas, new.deltas)).mean()
    if teacher.rpn_head is None or student.rpn_head is None or stage > 0 or not rpn_weight:
        return loss
    if not set(student.box_heads[0].in_features) <= set(student.rpn.in_features):
        return loss
    # A region is pooled from the maps that the RPN reads, so it can stand in for a small one.
    maps = [pooled.detach().to(student.kernels.dtype, memory_format=torch.channels_last)]
    outputs = *teacher.rpn_head(maps), *student.rpn_head(maps)
    drift = confident_rpn_distillation(*(levels[0] for levels in outputs))
    return loss + _RPN_WEIGHT * rpn_weight * drift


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
