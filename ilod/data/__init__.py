"""Datasets as labelling tools save them, read into Detectron2's standard dicts.

Importing this package loads neither PyTorch nor Detectron2.
"""

from ..utils.class_names import class_key
from .readers.dataset import Dataset, Problem
from .readers.images import IMAGE_SUFFIXES, read_image
from .readers.load import find_splits, load_dataset
from .readers.splits import Splits

__all__ = [
    "IMAGE_SUFFIXES",
    "Dataset",
    "Problem",
    "Splits",
    "class_key",
    "find_splits",
    "load_dataset",
    "read_image",
]
