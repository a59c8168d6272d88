"""Everything that a training iteration has computed, and the detector's own losses on it.

Shapes: N images, S sampled regions per image, K classes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Targets
from .boxes import encode, take
from .dense_rpn import DenseRPN
from .heads import Predictions
from .instance_losses import keypoint_loss, mask_loss
from .network import ModelOutputs
from .sampling import Sample, Samples, rematch

__all__ = ["Iteration", "deltas_of", "regression_error", "weighted"]

Losses = dict[str, Tensor]


@dataclass
class Iteration:
    """What a method makes its losses from.

    Attributes:
        student, teacher: what each model makes of the batch.
        targets: the boxes that the samples were matched to.
        samples: the sampled anchors and regions.
        stage: in a cascade, the stage that the regions belong to.
    """

    student: ModelOutputs
    _teacher: ModelOutputs | None
    targets: Targets
    samples: Samples
    stage: int = 0

    @property
    def teacher(self) -> ModelOutputs:
        """What the teacher makes of the batch."""
        if self._teacher is None:
            raise AttributeError("A method that sets needs_teacher = False has no teacher.")
        return self._teacher

    @cached_property
    def predictions(self) -> Predictions:
        """The student's predictions on the sampled regions."""
        return self.student.classify(self.samples.regions.boxes, self.stage)

    def classify_also(self, boxes: Tensor) -> Predictions:
        """Return the student's predictions on further (N, R, 4) boxes.

        Called before `predictions` is first used, it computes both in one pass of the box head.
        """
        if "predictions" in vars(self):
            return self.student.classify(boxes, self.stage)
        sampled = self.samples.regions.boxes
        both = self.student.classify(torch.cat([sampled, boxes], 1), self.stage)
        self.predictions, further = both.split(sampled.shape[1])
        return further

    @cached_property
    def labels(self) -> Tensor:
        """The (N, S) classes of the sampled regions, with K for background."""
        regions = self.samples.regions
        classes = self.targets.classes.gather(1, regions.target)
        return torch.where(regions.positive, classes, self.student.num_classes)

    @property
    def cross_entropy(self) -> Tensor:
        """The (N, S) cross-entropies of the student's predictions against `labels`."""
        return -self.predictions.logits.log_softmax(-1).gather(2, self.labels[..., None])[..., 0]

    @cached_property
    def foreground(self) -> Sample:
        """The first of the sampled regions, among which are all the positives."""
        heads = self.student.network.model.roi_heads
        count = max(int(heads.batch_size_per_image * heads.positive_fraction), 1)
        return Sample(*(x[:, :count] for x in self.samples.regions))

    @cached_property
    def instance_logits(self) -> dict[str, Tensor]:
        """The logits of the student's "mask" and "keypoint" heads, if any, on `foreground`."""
        return self.student.instance_logits(self.foreground.boxes)

    def stages(self) -> Iterator["Iteration"]:
        """Yield this object and, in a cascade, one for each later stage on its refined boxes."""
        yield (current := self)
        for stage in range(1, self.student.num_stages):
            regions = current.samples.regions
            boxes = self.student.refine(regions.boxes, current.predictions.deltas, current.stage)
            matcher = self.student.network.model.roi_heads.proposal_matchers[stage]
            samples = current.samples._replace(
                regions=rematch(regions, boxes, self.targets, matcher)
            )
            yield (current := replace(current, samples=samples, stage=stage))

    def on_ground_truth(self) -> "Iteration":
        """Return the same regions and predictions, matched to the labelled boxes alone."""
        heads, targets = self.student.network.model.roi_heads, self.student.batch.targets
        matcher = heads.proposal_matchers[self.stage] if self.stage else heads.proposal_matcher
        regions = self.samples.regions
        matched = rematch(regions, regions.boxes, targets, matcher)._replace(valid=regions.valid)
        other = replace(self, targets=targets, samples=self.samples._replace(regions=matched))
        other.predictions = self.predictions
        return other

    def region_mean(self, values: Tensor) -> Tensor:
        """Return the mean of (N, S) values over the whole batch's valid regions."""
        valid = self.samples.regions.valid
        return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)

    def detection_losses(
        self,
        box_losses: Callable[["Iteration"], Losses] | None = None,
        rpn_losses: Callable[["Iteration"], Losses] | None = None,
    ) -> Losses:
        """Return the detector's own losses, with Detectron2's names, weights and normalisation.

        Args:
            box_losses: a function to call at every stage, in place of `Iteration.box_losses`.
            rpn_losses: a function to call in place of `Iteration.rpn_losses`.
        """
        losses: Losses = {}
        for current in self.stages():
            suffix = f"_stage{current.stage}" if self.student.num_stages > 1 else ""
            losses |= {
                name + suffix: x
                for name, x in (box_losses or Iteration.box_losses)(current).items()
            }
        return losses | self._instance_losses() | (rpn_losses or Iteration.rpn_losses)(self)

    def box_losses(self, error: Tensor | None = None, regress: Tensor | None = None) -> Losses:
        """Return the box head's "loss_cls" and "loss_box_reg".

        Args:
            error: (N, S) values to average in place of `cross_entropy`.
            regress: (N, S) flags for the regions whose box error counts. By default all do.
        """
        predictor = self.student.network.box_heads[self.stage].predictor
        error = self.cross_entropy if error is None else error
        deltas = deltas_of(self.predictions.deltas, self.labels)
        box_error = self._regression(deltas, self.samples.regions, predictor)
        box_error = box_error if regress is None else box_error * regress
        losses = {"loss_cls": self.region_mean(error), "loss_box_reg": self.region_mean(box_error)}
        return weighted(losses, predictor.loss_weight)

    def rpn_losses(self, teacher: ModelOutputs | None = None) -> Losses:
        """Return the RPN's "loss_rpn_cls" and "loss_rpn_loc", or nothing if there is no RPN.

        Args:
            teacher: gives the targets of a `DenseRPN`'s anchors that match no box. Detectron2's RPN
                takes those for background.
        """
        rpn, anchors = self.student.network.rpn, self.samples.anchors
        if rpn is None:
            return {}
        logits, deltas = torch.cat(self.student.objectness, 1), torch.cat(self.student.deltas, 1)
        if isinstance(rpn, DenseRPN):
            valid = torch.cat(self.student.anchor_masks, 1)
            others = None
            if teacher is not None:
                others = torch.cat(teacher.objectness, 1), torch.cat(teacher.deltas, 1)
            return rpn.batched_losses(
                self.student.anchors, logits, deltas, self.targets, valid, others
            )
        assert anchors is not None
        logits, deltas = logits.gather(1, anchors.indices), take(deltas, anchors.indices)
        error = F.binary_cross_entropy_with_logits(
            logits, anchors.positive.to(logits.dtype), reduction="none"
        )
        count = rpn.batch_size_per_image * len(logits)
        losses = {
            "loss_rpn_cls": torch.where(anchors.valid, error, 0).sum() / count,
            "loss_rpn_loc": self._regression(deltas, anchors, rpn).sum() / count,
        }
        return weighted(losses, rpn.loss_weight)

    def _instance_losses(self) -> Losses:
        model, batch, losses = self.student.network.model, self.student.batch, {}
        if "mask" in self.instance_logits:
            error = mask_loss(
                self.instance_logits["mask"], self.foreground, batch, model.num_old_classes
            )
            losses["loss_mask"] = model.roi_heads.mask_head.loss_weight * error
        if "keypoint" in self.instance_logits:
            head = model.roi_heads.keypoint_head
            error = keypoint_loss(
                self.instance_logits["keypoint"], self.foreground, batch, head.loss_normalizer
            )
            losses["loss_keypoint"] = head.loss_weight * error
        return losses

    def _regression(self, deltas: Tensor, sample: Sample, head: Any) -> Tensor:
        """Return the positives' (N, S) smooth L1 errors, by an RPN's or predictor's settings."""
        wanted = encode(
            sample.boxes, take(self.targets.boxes, sample.target), head.box2box_transform
        )
        return regression_error(deltas, wanted, sample.positive, head)


def deltas_of(deltas: Tensor, classes: Tensor) -> Tensor:
    """Return the (..., 4) deltas of (...) classes, among (..., 4K) or class-agnostic ones."""
    deltas = deltas.unflatten(-1, (-1, 4))
    own = classes.clamp(max=deltas.shape[-2] - 1)[..., None, None]
    return deltas.gather(-2, own.expand(*classes.shape, 1, 4))[..., 0, :]


def regression_error(deltas: Tensor, wanted: Tensor, positive: Tensor, head: Any) -> Tensor:
    """Return the smooth L1 errors of (..., 4) deltas where `positive`, by the beta of `head`."""
    error = F.smooth_l1_loss(deltas, wanted, reduction="none", beta=head.smooth_l1_beta)
    return torch.where(positive, error.sum(-1), 0)


def weighted(losses: Losses, weights: dict[str, float]) -> Losses:
    """Return named losses times their weights, which are 1 unless given."""
    return {name: value * weights.get(name, 1.0) for name, value in losses.items()}
