"""Readers for VOC, COCO and YOLO data sets. `load` is the way in."""
