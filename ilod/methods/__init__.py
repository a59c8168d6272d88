"""The built-in methods. Importing this package registers them."""

from .base import METHODS, Method, get_method, register_method
from .baselines import Finetune, Joint
from .faster_ilod import ILOD, FasterILOD

__all__ = [
    "ILOD",
    "METHODS",
    "FasterILOD",
    "Finetune",
    "Joint",
    "Method",
    "get_method",
    "register_method",
]
