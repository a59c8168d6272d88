"""The writer for COCO: a file of annotations, and one in COCO's format for results."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from operator import eq
from pathlib import Path
from typing import Any

from pycocotools import mask as run_lengths

from ...errors import InputError
from ...utils.class_names import class_key
from ...utils.console import say
from ...utils.files import listing
from ...utils.text import read_text
from ..video import is_video
from .base import DatasetWriter, Detection, Sample

__all__ = ["CocoWriter"]

_VISIBLE = (
    0.05  # A keypoint with a lower score is left unlabelled, as Detectron2 leaves it undrawn.
)


class CocoWriter(DatasetWriter):
    """Writes the labels to annotations.json, and every detection to detections.json.

    Masks are RLEs. Images and categories are numbered from 1, unless `use_ids_of` is called.
    """

    IMAGES, FILES = "images", ("annotations.json", "detections.json")

    def __init__(
        self, folder: Path, files: Mapping[Path, Path], class_names: Sequence[str]
    ) -> None:
        super().__init__(folder, files, class_names)
        self._image_ids: dict[Path, Any] = {}
        self._category_ids = {name: number for number, name in enumerate(self.class_names, 1)}
        self._scored = set(self.class_names)  # The classes that detections.json lists.

    def use_ids_of(self, path: Path) -> None:
        """Take the ids of an annotation file, so that pycocotools can score the results by it."""
        text = read_text(path, "annotations")
        try:
            document = json.loads(text)
            categories = {class_key(str(x["name"])): x["id"] for x in document["categories"]}
            images = [(x["file_name"].replace("\\", "/"), x["id"]) for x in document["images"]]
        except KeyError as error:
            raise InputError(f"{path}: not a COCO annotation file; {error} is missing.") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}: not a COCO annotation file: {error}.") from None
        self._image_ids = _match_images(list(self.stems), images, path)
        self._scored = {name for name in self.class_names if class_key(name) in categories}
        if not self._scored:
            raise InputError(f"{path} has none of the model's classes, {self.class_names}.")
        if others := [name for name in self.class_names if name not in self._scored]:
            say(f"Left out of detections.json, as {path} lacks them: {', '.join(others)}")
        spare = count(max((x for x in categories.values() if isinstance(x, int)), default=0) + 1)
        self._category_ids = {
            name: categories[class_key(name)] if name in self._scored else next(spare)
            for name in self.class_names
        }

    @contextmanager
    def _describing(self) -> Iterator[None]:
        """Stream both files. Only the list of images is kept, to be written at the end."""
        self._images: list[dict[str, Any]] = []
        self._annotation_ids = count(1)
        categories = [{"id": number, "name": name} for name, number in self._category_ids.items()]
        with (
            self._streaming(self.FILES[0]) as write,
            self._streaming(self.FILES[1]) as write_results,
        ):
            write(
                '{"info": {"description": "Detections by ilod"}, "licenses": [],\n"annotations": '
            )
            with (
                listing(write, ensure_ascii=True) as self._add_annotation,
                listing(write_results, ensure_ascii=True) as self._add_result,
            ):
                yield
            write(f',"categories": {json.dumps(categories)},\n')
            write(f'"images": {json.dumps(self._images)}}}\n')

    def _annotate(self, sample: Sample) -> None:
        image_id = self._image_ids.get(sample.file, len(self._images) + 1)
        size = {"width": sample.width, "height": sample.height}
        self._images.append({"id": image_id, "file_name": sample.image.name} | size)
        for detection in sample.detections:
            if detection["class"] in self._scored:
                self._add_result(self._entry(image_id, detection))
        for label in sample.labels:
            entry = self._entry(image_id, label)
            entry |= {"id": next(self._annotation_ids), "area": _area(entry), "iscrowd": 0}
            if points := entry.get("keypoints"):
                points[2::3] = [2 * (score > _VISIBLE) for score in points[2::3]]
                entry["num_keypoints"] = points[2::3].count(2)
            self._add_annotation({"segmentation": []} | entry)

    def _entry(self, image_id: Any, detection: Detection) -> dict[str, Any]:
        x0, y0, x1, y1 = detection["box"]
        entry = {"image_id": image_id, "category_id": self._category_ids[detection["class"]]}
        entry |= {
            "bbox": [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)],
            "score": detection["score"],
        }
        if "mask" in detection:
            entry["segmentation"] = detection["mask"]
        if "keypoints" in detection:  # COCO's are pixel indices, and Detectron2's pixel centres.
            points = ((x - 0.5, y - 0.5, score) for x, y, score in detection["keypoints"])
            entry["keypoints"] = [round(value, 3) for point in points for value in point]
        return entry


def _area(entry: Mapping[str, Any]) -> float:
    if "segmentation" not in entry:
        return round(entry["bbox"][2] * entry["bbox"][3], 2)
    return float(run_lengths.area(entry["segmentation"]))


def _match_images(
    files: Sequence[Path], images: Sequence[tuple[str, Any]], path: Path
) -> dict[Path, Any]:
    """Find each file's id: that of the entry whose file name shares the longest ending with it."""
    by_name = defaultdict(list)
    for name, number in images:
        parts = name.split("/")
        by_name[parts[-1]].append((parts[::-1], number))
    ids: dict[Any, Path] = {}
    for file in files:
        shared = {
            number: sum(takewhile(bool, map(eq, parts, file.parts[::-1])))
            for parts, number in by_name[file.name]
        }
        best = [number for number, length in shared.items() if length == max(shared.values())]
        if len(best) != 1 or is_video(file):
            raise InputError(f"{path} does not list exactly one image that could be {file}.")
        if ids.setdefault(best[0], file) != file:
            raise InputError(f"{path}: image {best[0]} could be {ids[best[0]]} or {file}.")
    return {file: number for number, file in ids.items()}
