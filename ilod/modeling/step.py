"""Everything that a training step has computed, and the detector's own losses on it.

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
from .heads import Predictions
from .network import Outputs
from .sampling import Sample, Samples, rematch
from .shapes import keypoint_loss, mask_loss

__all__ = ["Step"]

Losses = dict[str, Tensor]


@dataclass
class Step:
    """What a method makes its losses from. In a cascade, the regions are those of one `stage`."""

    student: Outputs
    _teacher: Outputs | None
    targets: Targets
    samples: Samples
    stage: int = 0

    @property
    def teacher(self) -> Outputs:
        if self._teacher is None:
            raise AttributeError("A method that sets needs_teacher = False has no teacher.")
        return self._teacher

    @cached_property
    def predictions(self) -> Predictions:
        """The student's, on the sampled regions."""
        return self.student.classify(self.samples.regions.boxes, self.stage)

    def classify_also(self, boxes: Tensor) -> Predictions:
        """The student's predictions on further (N, R, 4) boxes.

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
        """(N, S): the class of each sampled region, and K for background."""
        regions = self.samples.regions
        classes = self.targets.classes.gather(1, regions.target)
        return torch.where(regions.positive, classes, self.student.num_classes)

    @property
    def cross_entropy(self) -> Tensor:
        """(N, S): of the student's predictions against `labels`."""
        return -self.predictions.logits.log_softmax(-1).gather(2, self.labels[..., None])[..., 0]

    @cached_property
    def foreground(self) -> Sample:
        """The first of the sampled regions, among which are all the positives."""
        heads = self.student.network.model.roi_heads
        count = max(int(heads.batch_size_per_image * heads.positive_fraction), 1)
        return Sample(*(x[:, :count] for x in self.samples.regions))

    @cached_property
    def shapes(self) -> dict[str, Tensor]:
        """The logits of the student's "mask" and "keypoint" heads, if any, on `foreground`."""
        return self.student.shapes(self.foreground.boxes)

    def stages(self) -> Iterator["Step"]:
        """This step and, in a cascade, one for each later stage, on the boxes of the one before."""
        yield (step := self)
        for stage in range(1, self.student.num_stages):
            regions = step.samples.regions
            boxes = self.student.refine(regions.boxes, step.predictions.deltas, step.stage)
            matcher = self.student.network.model.roi_heads.proposal_matchers[stage]
            samples = step.samples._replace(regions=rematch(regions, boxes, self.targets, matcher))
            yield (step := replace(step, samples=samples, stage=stage))

    def region_mean(self, values: Tensor) -> Tensor:
        """The mean of (N, S) values over the whole batch's valid regions."""
        valid = self.samples.regions.valid
        return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)

    def detection_losses(self, box_losses: Callable[["Step"], Losses] | None = None) -> Losses:
        """The detector's own losses, with Detectron2's names, weights and normalisation.

        `box_losses` stands in for the method of that name, at every stage.
        """
        losses: Losses = {}
        for step in self.stages():
            suffix = f"_stage{step.stage}" if self.student.num_stages > 1 else ""
            losses |= {
                name + suffix: x for name, x in (box_losses or Step.box_losses)(step).items()
            }
        return losses | self._shape_losses() | self._rpn_losses()

    def box_losses(self, error: Tensor | None = None, regress: Tensor | None = None) -> Losses:
        """`error` stands in for the (N, S) cross-entropies; `regress` limits the box loss."""
        predictor = self.student.network.box_heads[self.stage].predictor
        error = self.cross_entropy if error is None else error
        deltas = self.predictions.deltas.unflatten(-1, (-1, 4))
        own = self.labels.clamp(max=deltas.shape[2] - 1)[..., None, None].expand(-1, -1, 1, 4)
        box_error = self._regression(
            deltas.gather(2, own)[:, :, 0], self.samples.regions, predictor
        )
        box_error = box_error if regress is None else box_error * regress
        losses = {"loss_cls": self.region_mean(error), "loss_box_reg": self.region_mean(box_error)}
        return _weighted(losses, predictor.loss_weight)

    def _rpn_losses(self) -> Losses:
        rpn, anchors = self.student.network.rpn, self.samples.anchors
        if anchors is None:
            return {}
        logits = torch.cat(self.student.objectness, 1).gather(1, anchors.indices)
        deltas = take(torch.cat(self.student.deltas, 1), anchors.indices)
        error = F.binary_cross_entropy_with_logits(
            logits, anchors.positive.to(logits.dtype), reduction="none"
        )
        count = rpn.batch_size_per_image * len(logits)
        losses = {
            "loss_rpn_cls": torch.where(anchors.valid, error, 0).sum() / count,
            "loss_rpn_loc": self._regression(deltas, anchors, rpn).sum() / count,
        }
        return _weighted(losses, rpn.loss_weight)

    def _shape_losses(self) -> Losses:
        model, batch, losses = self.student.network.model, self.student.batch, {}
        if "mask" in self.shapes:
            error = mask_loss(self.shapes["mask"], self.foreground, batch, model.num_old_classes)
            losses["loss_mask"] = model.roi_heads.mask_head.loss_weight * error
        if "keypoint" in self.shapes:
            head = model.roi_heads.keypoint_head
            error = keypoint_loss(
                self.shapes["keypoint"], self.foreground, batch, head.loss_normalizer
            )
            losses["loss_keypoint"] = head.loss_weight * error
        return losses

    def _regression(self, deltas: Tensor, sample: Sample, head: Any) -> Tensor:
        """The (N, S) smooth L1 errors of the positives, by the settings of an RPN or predictor."""
        wanted = encode(
            sample.boxes, take(self.targets.boxes, sample.target), head.box2box_transform
        )
        error = F.smooth_l1_loss(deltas, wanted, reduction="none", beta=head.smooth_l1_beta)
        return torch.where(sample.positive, error.sum(-1), 0)


def _weighted(losses: Losses, weights: dict[str, float]) -> Losses:
    return {name: value * weights.get(name, 1.0) for name, value in losses.items()}
