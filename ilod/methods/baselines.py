"""The lower and the upper bound that methods are measured between."""

from ..modeling.method import Method, register_method

__all__ = ["Finetune", "Joint"]


@register_method("finetune")
class Finetune(Method):
    """Train on the new labels alone, and forget. Every base model is trained this way too."""

    needs_teacher = False
    capturable = True


@register_method("joint")
class Joint(Finetune):
    """Train from ImageNet weights with the labels of all the classes seen so far."""

    joint = True
    capturable = True
