"""Choosing images and labels from a dataset, and writing them as a user's dataset."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ilod.data import load_dataset
from ilod.data.protocol import is_ordinary

__all__ = ["Subset"]


@dataclass
class Subset:
    """Some dataset dicts, whose annotations each have their class's "name"."""

    records: list[dict]

    @classmethod
    def read(cls, path: Path, split: str) -> "Subset":
        """Read a whole split."""
        dataset = load_dataset(path, split)
        for record in dataset.records:
            for box in record["annotations"]:
                box["name"] = dataset.class_names[box["category_id"]]
        return cls(dataset.records)

    def __add__(self, other: "Subset") -> "Subset":
        return Subset(list({x["file_name"]: x for x in other.records + self.records}.values()))

    def __getitem__(self, images: slice) -> "Subset":
        return Subset(self.records[images])

    def showing(self, *names: str) -> "Subset":
        """Return the images that have an ordinary object of one of some classes."""
        return Subset([x for x in self.records if any(map(is_ordinary, _boxes(x, names)))])

    def some_of_each(self, names: Sequence[str], count: int) -> "Subset":
        """Return the first `count` images of each of some classes."""
        return sum((self.showing(name)[:count] for name in names), Subset([]))

    def without(self, *names: str) -> "Subset":
        """Return the images that have no object at all of some classes."""
        return Subset([x for x in self.records if not _boxes(x, names)])

    def labelling(self, *names: str) -> "Subset":
        """Return the same images, with the annotations of some classes only."""
        return Subset([x | {"annotations": _boxes(x, names)} for x in self.records])

    def renaming(self, names: Mapping[str, str]) -> "Subset":
        """Return the same images, with some classes labelled as others."""

        def renamed(box: dict) -> dict:
            return box | {"name": names.get(box["name"], box["name"])}

        return Subset(
            [x | {"annotations": [*map(renamed, x["annotations"])]} for x in self.records]
        )

    def numbered(self, names: Sequence[str]) -> list[dict]:
        """Return dataset dicts whose category ids index `names`."""
        records = self.labelling(*names).records
        return [
            x | {"annotations": [y | {"category_id": names.index(y["name"])} for y in boxes]}
            for x, boxes in ((x, x["annotations"]) for x in records)
        ]

    def write(self, folder: Path) -> Path:
        """Write a COCO dataset of links to the images. Difficult objects become crowds."""
        folder.mkdir(parents=True, exist_ok=True)
        names = sorted({box["name"] for x in self.records for box in x["annotations"]})
        images = []
        boxes: list[dict] = []
        for index, record in enumerate(self.numbered(names), 1):
            file = Path(record["file_name"]).resolve()
            if not (link := folder / file.name).exists():
                link.symlink_to(file)
            size = {"width": record["width"], "height": record["height"]}
            images.append({"id": index, "file_name": file.name} | size)
            for box in record["annotations"]:
                x0, y0, x1, y1 = box["bbox"]
                ids = {"id": len(boxes) + 1, "image_id": index, "category_id": box["category_id"]}
                crowd = int(not is_ordinary(box))
                boxes.append(ids | {"bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": crowd})
        categories = [{"id": index, "name": name} for index, name in enumerate(names)]
        if boxes:
            contents = {"images": images, "annotations": boxes, "categories": categories}
            (folder / "annotations.json").write_text(json.dumps(contents))
        return folder


def _boxes(record: dict, names: Collection[str]) -> list[dict]:
    return [box for box in record["annotations"] if box["name"] in names]
