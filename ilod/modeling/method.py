"""What a method is, and the registry that ILOD.METHOD names one from."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ..checkpoint.model_folder import ModelFolder
from ..checkpoint.weights import read_tensors
from ..config.components import METHODS
from ..errors import InputError
from .batch import Targets
from .iteration import Iteration
from .network import ModelOutputs
from .sampling import Samples, sample

__all__ = ["Method", "get_method", "register_method"]


class Method(nn.Module):
    """A way to train a student beside its teacher. The base class does plain fine-tuning.

    A method's parameters are trained with the student's, and its `state_dict` is saved in
    checkpoints. Neither is part of the finished detector.

    Args:
        cfg: the training's config, which holds the keys that `add_config` declares.

    Attributes:
        needs_teacher: whether the old detector runs beside the student.
        joint: whether it trains afresh on the data of all the classes so far, as an upper bound.
        partial_labels: whether its losses follow `Batch.complete`, and so take no unlabelled object
            for background. `ilod add` then accepts --partial, --complete and --replay.
        capturable: a promise that its losses never read a tensor on the host, and that no Python
            value in them changes between iterations. A GPU may then replay them as a CUDA graph.
            Subclasses do not inherit the promise.
        head_rate: a factor on the learning rate of the RPN and the RoI heads, apart from res5.
    """

    needs_teacher: ClassVar[bool] = True
    joint: ClassVar[bool] = False
    partial_labels: ClassVar[bool] = False
    capturable: ClassVar[bool] = False
    head_rate = 1.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.capturable = cls.__dict__.get("capturable", False)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()

    @classmethod
    def add_config(cls, cfg: CfgNode) -> None:
        """Declare the method's config keys, with their defaults."""

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        """Build the method, and give it the memory that the folder of MODEL.WEIGHTS holds."""
        method, folder = cls(cfg), ModelFolder.of(cfg.MODEL.WEIGHTS)
        if folder is not None and folder.method_memory.is_file():
            method.load_memory(read_tensors(folder.method_memory))
        return method

    def memory(self) -> dict[str, Tensor]:
        """Return tensors to keep in the finished model folder, for the step that follows it."""
        return {}

    def load_memory(self, memory: dict[str, Tensor]) -> None:
        """Take what `memory` returned when the teacher was trained, by this method or another."""

    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """Called once, after the student has taken the teacher's weights and grown its head."""

    def extra_records(self, records: list[dict]) -> list[dict]:
        """Return dataset dicts to train on beside the step's own `records`."""
        return []

    def prepare_batch(self, inputs: list[dict]) -> list[dict]:
        """Return the input dicts of an iteration, given those that the loader has yielded."""
        return inputs

    def before_train(self, trainer: Any) -> None:
        """Called before the first iteration of a protocol step, and again after each resume."""

    def after_iteration(self, trainer: Any) -> None:
        """Called after each update of the weights, before any checkpoint is saved."""

    def after_train(self, trainer: Any) -> None:
        """Called after the last iteration of a protocol step, before the model is saved."""

    def targets(self, labelled: Targets, teacher: ModelOutputs | None) -> Targets:
        """Return the boxes that anchors and regions are matched to, given the ground truth."""
        return labelled

    def losses(self, iteration: Iteration) -> dict[str, Tensor]:
        """Return named scalar losses, whose sum is minimised."""
        return iteration.detection_losses()

    def forward(
        self, student: ModelOutputs, teacher: ModelOutputs | None, samples: Samples | None = None
    ) -> dict[str, Tensor]:
        """Sample anchors and regions, unless `samples` are given, and return the losses on them."""
        targets = self.targets(student.batch.targets, teacher)
        samples = samples or sample(student, targets)
        return self.losses(Iteration(student, teacher, targets, samples))


def register_method(name: str) -> Callable[[type[Method]], type[Method]]:
    """Return a class decorator that makes a method available as `ILOD.METHOD name`."""

    def register(method: type[Method]) -> type[Method]:
        if METHODS.setdefault(name, method).__module__ != method.__module__:
            raise InputError(
                f"{method.__module__} registers the method {name!r}, "
                f"but {METHODS[name].__module__} already has. Choose another name."
            )
        METHODS[name] = method
        return method

    return register


def get_method(name: str) -> type[Method]:
    """Return the class of a registered method, or raise `InputError` with the names there are."""
    if name not in METHODS:
        raise InputError(
            f"ILOD.METHOD: there is no method {name!r}. Choose from {', '.join(sorted(METHODS))}, "
            "or name the file that registers it in ILOD.IMPORTS."
        )
    return METHODS[name]
