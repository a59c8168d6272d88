"""The writer for Pascal VOC."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

from .base import DatasetWriter, Sample

__all__ = ["VocWriter"]


class VocWriter(DatasetWriter):
    """Writes boxes only, in whole pixels that are counted from 1."""

    IMAGES, LABELS, FILES = "JPEGImages", "Annotations/{}.xml", ("ImageSets/Main/trainval.txt",)

    @contextmanager
    def _describing(self) -> Iterator[None]:
        self._ids: list[str] = []
        yield
        self._write(self.FILES[0], "".join(f"{name}\n" for name in self._ids))

    def _annotate(self, sample: Sample) -> None:
        image, size = sample.image, {"width": sample.width, "height": sample.height, "depth": 3}
        header = {"folder": self.IMAGES, "filename": image.name, "size": size, "segmented": 0}
        root = _element("annotation", header)
        for label in sample.labels:
            x0, y0, x1, y1 = map(round, label["box"])
            x1, y1 = max(x1, 1), max(y1, 1)
            box = {"xmin": min(x0 + 1, x1), "ymin": min(y0 + 1, y1), "xmax": x1, "ymax": y1}
            flags = {"pose": "Unspecified", "truncated": 0, "difficult": 0}
            root.append(_element("object", {"name": label["class"], **flags, "bndbox": box}))
        ElementTree.indent(root)
        self._write(self.LABELS.format(image.stem), ElementTree.tostring(root, "unicode") + "\n")
        self._ids.append(image.stem)


def _element(tag: str, content: Any) -> ElementTree.Element:
    """Build an element from its text, or from a dict of its children's content by their tags."""
    element = ElementTree.Element(tag)
    if isinstance(content, dict):
        element.extend([_element(*child) for child in content.items()])
    else:
        element.text = str(content)
    return element
