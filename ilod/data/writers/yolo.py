"""The writer for YOLO, in Ultralytics' layout."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from .base import DatasetWriter, Sample

__all__ = ["YoloWriter"]


class YoloWriter(DatasetWriter):
    """Writes boxes only. An image without any gets an empty file, which marks it as background."""

    IMAGES, LABELS, FILES = "images", "labels/{}.txt", ("data.yaml", "classes.txt")

    @contextmanager
    def _describing(self) -> Iterator[None]:
        yield
        # Ultralytics requires a `val`. ilod sees that it is the same, and holds images out instead.
        names = dict(enumerate(self.class_names))
        settings = {"train": self.IMAGES, "val": self.IMAGES, "nc": len(names), "names": names}
        self._write("classes.txt", "".join(f"{name}\n" for name in self.class_names))
        self._write("data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))

    def _annotate(self, sample: Sample) -> None:
        rows, sides = [], (sample.width, sample.height) * 2
        for label in sample.labels:
            x0, y0, x1, y1 = (x / side for x, side in zip(label["box"], sides, strict=True))
            box = " ".join(f"{x:.6f}" for x in ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0))
            rows.append(f"{self.class_names.index(label['class'])} {box}\n")
        self._write(self.LABELS.format(sample.image.stem), "".join(rows))
