"""A student and its teacher, ready to run: weights folded, trunk shared and graphs captured."""

from collections.abc import Iterable

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ..data.feature_cache import FeatureCache
from .backbone import Features
from .batch import Batch
from .changes import ChangeDetector, has_hooks
from .graphs import Replayer
from .kernels import Kernels
from .layers import Mode, undeclared_module
from .network import ModelOutputs, Network, PaddedDetections, Regions
from .trunk_features import TrunkFeatures

__all__ = ["Runtime", "synchronizes_processes"]


class Runtime:
    """The fast forms of a student and its teacher, for the mode that the student is in now.

    Args:
        student: the model that trains or detects.
        teacher: its frozen teacher, if it has one and is training.
        kernels: how to compute.
        cuda_graphs: whether CUDA graphs are allowed.
        cache: keeps the features of a trunk that sees each image by itself.

    Attributes:
        student, teacher: their `Network`s.
        shares_trunk: whether one pass through the student's trunk serves the teacher too.
        shares_rpn_hidden: whether that holds as far as the hidden layers of the RPN.
        add_trunk_features: runs such a trunk on input dicts, or is None.
        replayer: runs functions as CUDA graphs where that pays, or is None.
        obstacle: why there is no `replayer`.
    """

    def __init__(
        self,
        student: GeneralizedRCNN,
        teacher: GeneralizedRCNN | None,
        kernels: Kernels,
        cuda_graphs: bool,
        cache: FeatureCache | None = None,
    ) -> None:
        parts = [part for model in (student, teacher) if model for part in _parts(model)]
        modules = [module for part in parts for module in part.modules()]
        self.hooked = has_hooks(modules)
        self.student = Network(student, Mode(kernels, student.training, self.hooked))
        self.teacher, self.shares_trunk, self.shares_rpn_hidden = None, False, False
        if teacher is not None:
            mode = Mode(kernels, False, self.hooked)
            self.teacher = Network(teacher, mode, self.student.backbone.depth)
            self.shares_trunk = self.teacher.has_trunk_of(self.student)
            if self.shares_trunk:
                self.shares_rpn_hidden = self.student.has_rpn_hidden_of(self.teacher)
        self.add_trunk_features = None
        if self.student.backbone.per_image and (teacher is None or self.shares_trunk):
            self.add_trunk_features = TrunkFeatures(self.student, cache)

        self.obstacle = None
        if student.device.type != "cuda":
            self.obstacle = "they need a GPU"
        elif not cuda_graphs:
            self.obstacle = "ILOD.CUDA_GRAPHS is False"
        elif not kernels.capturable:
            self.obstacle = "the plain NMS waits for the GPU"
        elif self.hooked:
            self.obstacle = "a graph would skip the model's hooks"
        elif (own := undeclared_module(nn.ModuleList(parts), "capturable")) is not None:
            self.obstacle = f"{type(own).__name__} is not declared capturable"
        elif synchronizes_processes(modules):
            self.obstacle = "SyncBatchNorm waits for other processes"
        self.replayer = None if self.obstacle else Replayer()
        self._changes = ChangeDetector(modules, student.training)
        self._parts = list(map(id, _parts(student)))

    def is_stale(self, student: GeneralizedRCNN) -> bool:
        """Whether either model has been changed in a way that calls for a new runtime."""
        return self._changes.changed or self._parts != list(map(id, _parts(student)))

    def features(self, batch: Batch) -> tuple[Features, Features | None]:
        """Return the feature maps of the student's backbone and of the teacher's, if it has one."""
        trunk, teacher_features = self.student.trunk_features(batch), None
        if self.teacher is not None:
            with torch.no_grad():
                own = trunk if self.shares_trunk else self.teacher.trunk_features(batch)
                teacher_features = self.teacher.backbone.run_rest(own)
        return self.student.backbone.run_rest(trunk), teacher_features

    def teacher_outputs(
        self, batch: Batch, features: Features | None, rpn_hidden: list[Tensor] | None = None
    ) -> ModelOutputs | None:
        """Return the teacher's outputs, given the second result of `features`."""
        if self.teacher is None or features is None:
            return None
        with torch.no_grad():
            return ModelOutputs(self.teacher, batch, features, rpn_hidden)

    def outputs(self, batch: Batch) -> tuple[ModelOutputs, ModelOutputs | None]:
        """Return the outputs of the student and of the teacher, if it has one."""
        student, teacher = self.features(batch)
        hidden = self.student.rpn_hidden(student) if self.shares_rpn_hidden else None
        outputs = ModelOutputs(self.student, batch, student, hidden)
        return outputs, self.teacher_outputs(batch, teacher, hidden)

    def detect(self, batch: Batch) -> tuple[PaddedDetections, Regions, Features]:
        """Return the student's detections, and the proposals and features that they come from.

        The features are left out unless a mask or keypoint head needs them.
        """

        def detect(batch: Batch) -> tuple[PaddedDetections, Regions, Features]:
            outputs, _ = self.outputs(batch)
            features = outputs.features if self.student.instance_heads else {}
            return outputs.detect(), outputs.proposals(), features

        if self.replayer is None:
            return detect(batch)
        return self.replayer(detect, [batch], self.student.test_settings())


def synchronizes_processes(modules: Iterable[nn.Module]) -> bool:
    """Whether any of `modules` exchanges batch statistics with other processes."""
    return any(x.training and "SyncBatchNorm" in type(x).__name__ for x in modules)


def _parts(model: GeneralizedRCNN) -> list[nn.Module]:
    parts = model.backbone, model.proposal_generator, model.roi_heads
    return [part for part in parts if part is not None]
