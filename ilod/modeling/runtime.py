"""A student and its teacher, ready to run: weights folded, stages shared and graphs recorded."""

from collections.abc import Iterable
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ..graphs import Replayer
from ..kernels import Kernels
from .backbone import Features
from .batch import Batch
from .layers import Mode, is_stock
from .network import Detections, Network, Outputs, Regions

__all__ = ["Runtime", "synchronizes_processes"]


class Runtime:
    """Serves the mode that the student is in now, until it is `stale`.

    Attributes:
        replayer: runs functions as CUDA graphs where that pays, or None.
        obstacle: why there is no `replayer`.
    """

    def __init__(
        self,
        student: GeneralizedRCNN,
        teacher: GeneralizedRCNN | None,
        kernels: Kernels,
        cuda_graphs: bool,
    ) -> None:
        self.training = student.training
        self.student = Network(student, Mode(kernels, self.training))
        self.teacher = None if teacher is None else Network(teacher, Mode(kernels, False))
        self.same_input = teacher is not None and all(
            torch.equal(getattr(student, name), getattr(teacher, name))
            for name in ("pixel_mean", "pixel_std")
        )
        self.shared_depth = 0
        if self.teacher is not None and self.same_input:
            self.shared_depth = self.student.backbone.shared_depth(self.teacher.backbone)

        modules = [part for model in (student, teacher) if model for part in _modules(model)]
        self.obstacle = _obstacle_to_graphs(student.device, modules, kernels, cuda_graphs)
        self.replayer = None if self.obstacle else Replayer()
        self._watched = [tensor for module in modules for tensor in _foldable(module)]
        self._stamp = self._read_stamp()

    @property
    def stale(self) -> bool:
        """Whether a tensor taken for constant has been changed, or one frozen or thawed."""
        return self._stamp != self._read_stamp()

    def _read_stamp(self) -> list[Any]:
        return [
            (x.data_ptr(), None if self.training and x.requires_grad else x._version)
            for x in self._watched
        ]

    def outputs(self, batch: Batch) -> tuple[Outputs, Outputs | None]:
        """The student's and the teacher's outputs, from one pass through the stages they share."""
        if self.teacher is None:
            return self.student(batch), None
        with torch.no_grad():
            pixels = self.student.normalize(batch)
            trunk = self.student.backbone.trunk(pixels, self.shared_depth)
            teacher = self.teacher(batch, pixels if self.same_input else None, trunk)
        return self.student(batch, pixels, trunk), teacher

    def detect(self, batch: Batch) -> tuple[Detections, Regions, Features]:
        """The student's detections, and the proposals and features that they come from."""

        def detect(*tensors: Tensor) -> tuple[Detections, Regions, Features]:
            outputs = self.student(Batch(*tensors))
            proposals = outputs.proposals()
            features = outputs.features if self.student.shape_heads else {}  # A graph keeps these.
            return outputs.detect(proposals), proposals, features

        return detect(*batch) if self.replayer is None else self.replayer(detect, batch)


def _obstacle_to_graphs(
    device: torch.device, modules: list[nn.Module], kernels: Kernels, wanted: bool
) -> str | None:
    if device.type != "cuda":
        return "they need a GPU"
    if not wanted:
        return "ILOD.CUDA_GRAPHS is False"
    if not kernels.capturable:
        return "the plain NMS waits for the GPU"
    for module in modules:
        if not is_stock(module):
            return f"a graph would skip the Python code of {type(module).__name__}"
    return "SyncBatchNorm waits for other processes" if synchronizes_processes(modules) else None


def synchronizes_processes(modules: Iterable[nn.Module]) -> bool:
    """Whether any of `modules` exchanges batch statistics with other processes."""
    return any(x.training and "SyncBatchNorm" in type(x).__name__ for x in modules)


def _modules(model: GeneralizedRCNN) -> list[nn.Module]:
    parts = model.backbone, model.proposal_generator, model.roi_heads
    return [module for part in parts if part is not None for module in part.modules()]


def _foldable(module: nn.Module) -> list[Tensor]:
    if isinstance(module, FrozenBatchNorm2d):
        return list(module.buffers())
    return list(module.parameters(recurse=False))
