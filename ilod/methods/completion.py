"""Label completion: the teacher supplies the labels that the new data leaves out.

Each image says which classes are completely labelled in it. For those the labels are the truth,
absence included. For its other classes the teacher speaks, and a new class is left untaught. The
old classes that the images lack are rehearsed from prototypes.
"""

import math
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.utils.comm import get_rank
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ..data.loaders import TrainLoader
from ..losses import (
    embedding_distillation,
    teacher_cross_entropy,
    weighted_box_distillation,
)
from ..modeling.batch import PADDING, Targets
from ..modeling.boxes import pairwise_iou
from ..modeling.heads import Predictions
from ..modeling.iteration import Iteration, deltas_of, regression_error, weighted
from ..modeling.method import register_method
from ..modeling.network import ModelOutputs
from .copy_paste import paste_objects
from .faster_ilod import FasterILOD
from .mosaic import has_patches
from .prototypes import Prototypes, classify_prototypes
from .region_cache import RegionCache
from .rehearsal import Rehearsal
from .solving import solve_predictor, solve_rpn
from .survey import Examples, Survey

__all__ = ["Completion"]

_SURVEYED_PER_ITERATION = 4  # In batches. A short training gets a short survey.
_SOLVED_PROTOTYPES = 1024  # The noisy prototypes that the new rows are first fitted beside.


@register_method("completion")
class Completion(FasterILOD):
    """Label completion, with the settings of ILOD.COMPLETION and ILOD.DISTILL.

    It keeps Faster ILOD's feature and RPN terms, and replaces its box-head losses.
    """

    capturable = partial_labels = True

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.completion, self.roi_weight = cfg.ILOD.COMPLETION, 0.0
        self.feature_weight *= self.completion.DISTILL_FEATURES
        self.rpn_weight *= cfg.MODEL.PROPOSAL_GENERATOR.NAME != "DenseRPN"  # See `rpn_losses`.
        self.head_rate = self.completion.HEAD_RATE
        self.rehearsal = Rehearsal(None)
        self.cache: RegionCache | None = None
        self._rehearsed_rpn_weight = self.settings.RPN_WEIGHT
        self._pasting_seed: int | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        """Build the method, with the prototypes that the teacher's folder holds."""
        method = super().from_config(cfg)
        method.rehearsal = Rehearsal(
            Prototypes.of(cfg.MODEL.WEIGHTS), method.completion.LEAST_SHIFT
        )
        return method

    @torch.no_grad()
    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """Start each new class as a rare kind of background, so that the old detections stand."""
        old = student.num_old_classes
        for predictor in student.roi_heads.modules():
            if isinstance(predictor, FastRCNNOutputLayers):
                scores, boxes = predictor.cls_score, predictor.bbox_pred
                scores.weight[old:-1] = scores.weight[-1] + 0.1 * scores.weight[old:-1]
                scores.bias[old:-1] = scores.bias[-1] + math.log(self.completion.NEW_CLASS_PRIOR)
                for rows in boxes.weight, boxes.bias:
                    by_class = rows.unflatten(0, (-1, 4))
                    by_class[old:] = by_class[:old].mean(0)

    def targets(self, labelled: Targets, teacher: ModelOutputs | None) -> Targets:
        """Add the teacher's detections, as objects for the RPN and for the sampling of regions."""
        assert teacher is not None
        own = self.completion
        found = teacher.detect(self.candidates(teacher), own.SCORE, own.NMS_IOU, own.MAX_OBJECTS)
        overlap = pairwise_iou(found.boxes, labelled.boxes) * (labelled.classes >= 0)[:, None]
        empty = (found.boxes[..., 2:] <= found.boxes[..., :2]).any(-1)
        refuted = teacher.batch.complete.gather(1, found.classes.clamp(min=0))
        refuted |= overlap.amax(2) > own.SAME_OBJECT_IOU
        classes = found.classes.masked_fill(refuted | empty, PADDING)
        return Targets(
            torch.cat([labelled.boxes, found.boxes], 1), torch.cat([labelled.classes, classes], 1)
        )

    def rpn_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Let the teacher label a `DenseRPN`'s other anchors, in place of Faster ILOD's term."""
        return iteration.rpn_losses(teacher=iteration.teacher)

    def box_losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Train regions near a ground-truth box on its label, and all others on the teacher."""
        iteration = iteration.on_ground_truth()
        regions, complete = iteration.samples.regions, iteration.student.batch.complete
        teacher = iteration.teacher.classify(regions.boxes, iteration.stage)
        labelled = regions.iou >= self.completion.LABELLED_IOU
        soft, distilled = self._distil(teacher, iteration.predictions, labelled, complete[:, None])
        losses = iteration.box_losses(
            torch.where(labelled, iteration.cross_entropy, soft), regress=labelled
        )
        losses |= {name: iteration.region_mean(x) for name, x in distilled.items()}
        if self.cache and iteration.stage == 0:  # Each region counts alike, cached or not.
            count = self.completion.CACHED * len(complete)
            share = count / (count + labelled.numel())
            pooled, numbers = self.cache.draw(count)
            examples = Examples(*(x[numbers] for x in self._examples))
            cached = self.cached_losses(iteration, pooled, examples)
            losses = {name: torch.lerp(x, cached[name], share) for name, x in losses.items()}
        if self.rehearsal.means is not None and self.settings.REHEARSAL_WEIGHT:
            loss = self.rehearsal(iteration, self.completion.REHEARSED, self._rehearsed_rpn_weight)
            losses["loss_rehearsal"] = self.settings.REHEARSAL_WEIGHT * loss
        return losses

    def _distil(
        self, teacher: Predictions, student: Predictions, labelled: Tensor, complete: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each region's cross-entropy with the teacher, and its other two terms by name."""
        boxes = weighted_box_distillation(teacher.logits, teacher.deltas, student.deltas)
        drift = embedding_distillation(teacher.embedding, student.embedding)
        return teacher_cross_entropy(teacher.logits, student.logits, complete), {
            "loss_distill_box": boxes * ~labelled,
            "loss_distill_embedding": self.settings.EMBEDDING_WEIGHT * drift * ~labelled,
        }

    def cached_losses(
        self, iteration: Iteration, pooled: Tensor, own: Examples
    ) -> dict[str, Tensor]:
        """Return the terms of `box_losses` on a survey's examples, from (M, C, P, P) features."""
        old, new = (
            x.network.box_heads[0].predictor for x in (iteration.teacher, iteration.student)
        )
        old_logits, old_deltas = old(own.embedding)
        teacher = Predictions(old_logits, old_deltas, own.embedding)
        student = classify_prototypes(iteration.student.network, pooled)
        labelled = own.iou >= self.completion.LABELLED_IOU
        soft, distilled = self._distil(teacher, student, labelled, own.complete)
        hard = F.cross_entropy(student.logits, own.classes, reduction="none")
        positive = labelled & (own.classes < iteration.student.num_classes)
        deltas = deltas_of(student.deltas, own.classes)
        losses = {
            "loss_cls": torch.where(labelled, hard, soft),
            "loss_box_reg": regression_error(deltas, own.deltas, positive, new),
        }
        losses = weighted(losses, new.loss_weight) | distilled
        return {name: x.mean() for name, x in losses.items()}

    def before_train(self, trainer: Any) -> None:
        """Survey the step's images, choose what to rehearse, and fit the output layers."""
        model, own, loader = trainer.model, self.completion, trainer.data_loader
        # A user's own loader does its own augmentation.
        self._pasting_seed = loader.seed if isinstance(loader, TrainLoader) else None
        batches = math.ceil(own.SURVEYED / trainer.cfg.SOLVER.IMS_PER_BATCH)
        if (batches := min(batches, _SURVEYED_PER_ITERATION * trainer.max_iter)) < 1:
            return
        if own.CACHED and not has_patches(model.runtime().teacher):
            self.cache = RegionCache(round(own.CACHE_GIGABYTES * 2**30))
        with torch.autocast(model.device.type, enabled=False):
            survey = Survey(model, trainer.first_batches(batches), self.cache, own.SOLVE)
            self.rehearsal.adapt(survey, model.runtime().teacher)
            if own.SOLVE and survey.labelled and trainer.start_iter == 0:
                self._solve(model.runtime(), survey)
        if self.cache:
            self._train_heads_alone(model, survey)

    def _train_heads_alone(self, model: GeneralizedRCNN, survey: Survey) -> None:
        """Freeze the backbone, whose output is cached, and the RPN, to keep its solution."""
        self._examples = survey.examples
        self.feature_weight = self.rpn_weight = self._rehearsed_rpn_weight = 0.0
        for part in filter(None, (model.backbone, model.proposal_generator)):
            part.requires_grad_(False)

    def _solve(self, runtime: Any, survey: Survey) -> None:
        count = min(len(survey.examples.iou), _SOLVED_PROTOTYPES)
        count = count if self.settings.REHEARSAL_WEIGHT else 0
        rehearsed = self.rehearsal.embeddings(survey, runtime.teacher, count)
        student, teacher = (x.box_heads[0].predictor for x in (runtime.student, runtime.teacher))
        iou = self.completion.LABELLED_IOU
        solve_predictor(student, teacher, survey.examples, rehearsed, iou, survey.relabelled)
        if survey.cells is not None:
            solve_rpn(runtime.student.rpn.rpn_head, survey.cells)

    def prepare_batch(self, inputs: list[dict]) -> list[dict]:
        """Paste labelled objects into other images of the batch."""
        if self._pasting_seed is None or not self.completion.PASTE:
            return inputs
        random = np.random.default_rng(
            [self._pasting_seed, get_rank(), get_event_storage().iter, 2]
        )
        return paste_objects(inputs, self.completion.PASTE, random)
