"""The built-in methods. Importing this package registers them."""

from ..config.components import METHODS
from ..modeling.method import Method, get_method, register_method
from .baselines import Finetune, Joint
from .completion import Completion
from .faster_ilod import ILOD, FasterILOD
from .mma import MMA
from .original_ilod import OriginalILOD

__all__ = [
    "ILOD",
    "METHODS",
    "MMA",
    "Completion",
    "FasterILOD",
    "Finetune",
    "Joint",
    "Method",
    "OriginalILOD",
    "get_method",
    "register_method",
]
