"""Writing detections as a dataset, which ilod's readers and labelling tools load."""

from .base import DatasetWriter
from .coco import CocoWriter
from .voc import VocWriter
from .yolo import YoloWriter

__all__ = ["WRITERS", "CocoWriter", "DatasetWriter"]

WRITERS: dict[str, type[DatasetWriter]] = {"coco": CocoWriter, "yolo": YoloWriter, "voc": VocWriter}
