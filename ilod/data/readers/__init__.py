"""Readers for VOC, COCO and YOLO datasets. `load.py` has the entry points.

Each format's module recognises its files and returns a `Layout`, which has a `Part` for each split.
A part reads its files into a `Collector`, which checks and repairs them.
"""
