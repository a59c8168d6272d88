"""Teach a trained Detectron2 detector new classes without forgetting the old ones."""

from .errors import InputError

__all__ = ["InputError"]
