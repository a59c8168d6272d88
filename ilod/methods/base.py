"""What a method is, and the registry that ILOD.METHOD names one from."""

from collections.abc import Callable
from typing import Any, ClassVar

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ..errors import InputError
from ..modeling.batch import Targets
from ..modeling.network import Outputs
from ..modeling.sampling import Samples, sample
from ..modeling.step import Step

__all__ = ["METHODS", "Method", "get_method", "register_method"]


class Method(nn.Module):
    """A way to train a student beside its teacher. As it stands, plain fine-tuning.

    A method's parameters are trained with the student's, and its `state_dict` is saved in
    checkpoints. Neither is part of the finished detector.
    """

    needs_teacher: ClassVar[bool] = True
    # Train afresh on the data of all the classes so far, as an upper bound for the other methods.
    joint: ClassVar[bool] = False
    # Set this only if a step never reads a tensor on the host and no Python value changes between
    # iterations. The step is then replayed as a CUDA graph. Subclasses do not inherit the promise.
    capturable: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.capturable = cls.__dict__.get("capturable", False)

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()

    @classmethod
    def add_config(cls, cfg: CfgNode) -> None:
        """Declare the method's config keys, with their defaults."""

    def initialize(self, student: GeneralizedRCNN, teacher: GeneralizedRCNN | None) -> None:
        """Called once, after the student has taken the teacher's weights and grown its head."""

    def before_train(self, trainer: Any) -> None:
        """Called before the first iteration of a protocol step, and again after each resume."""

    def after_train(self, trainer: Any) -> None:
        """Called after the last iteration of a protocol step, before the model is saved."""

    def targets(self, labelled: Targets, teacher: Outputs | None) -> Targets:
        """The boxes that anchors and regions are matched to."""
        return labelled

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Named scalars, whose sum is minimised."""
        return step.detection_losses()

    def forward(
        self, student: Outputs, teacher: Outputs | None, samples: Samples | None = None
    ) -> dict[str, Tensor]:
        targets = self.targets(student.batch.targets, teacher)
        return self.losses(Step(student, teacher, targets, samples or sample(student, targets)))


METHODS: dict[str, type[Method]] = {}


def register_method(name: str) -> Callable[[type[Method]], type[Method]]:
    """A class decorator that makes a method available as `ILOD.METHOD name`."""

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
    if name not in METHODS:
        raise InputError(
            f"ILOD.METHOD: there is no method {name!r}. Choose from {', '.join(sorted(METHODS))}, "
            "or name the file that registers it in ILOD.IMPORTS."
        )
    return METHODS[name]
