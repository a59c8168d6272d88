"""The reader for YOLO, which has a text file for each image and a file of classes and splits."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...utils.class_names import class_key, names_in, read_names
from ...utils.text import number, read_head, read_lines, read_tree
from .collector import Box, Collector, Size
from .folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folders, name_key, stem, suffix
from .images import IMAGE_SUFFIXES, image_size
from .splits import WHOLE, Layout, is_split_folder, role

__all__ = ["CONFIG_SUFFIXES", "find", "find_by_class_list", "from_config"]

_Names = tuple[str, dict[int, int]]  # A file of class names, and its numbers' class indices.

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_TXT = (".txt",)
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml")
_HAS_NAMES = re.compile(rb"""(?<!\w)names["']?\s*[:=]""", re.IGNORECASE)
# What tools add to an image's name: Label Studio's upload id, or the image's own suffix.
_ADDED = re.compile(rf"(?i)^[0-9a-f]{{8}}(-|__)|({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$")
_NOT_LABELS = re.compile("(?i)classes|readme.*")
_LARGEST = 2.0  # Coordinates are relative to the image's size. Larger ones must be in pixels.


def find(root: str, folders: Folders) -> Layout | None:
    """Return the layout of a folder that has a data.yaml, by that or another name, or None."""
    files = folders.files(root, CONFIG_SUFFIXES)
    configs = [file for file in files if stem(file).lower() == "data"]
    configs = configs or [file for file in files if _HAS_NAMES.search(read_head(file))]
    if len(configs) > 1:
        raise InputError(f"{root}: give one of these datasets: {', '.join(configs)}.")
    return from_config(configs[0], folders) if configs else None


def find_by_class_list(
    root: str, folders: Folders, config: "_Config | None" = None
) -> Layout | None:
    """Return the layout of a folder whose class list names no splits, as LabelImg saves it.

    Args:
        root: the dataset's folder. Its splits are the subfolders that are named like one.
        folders: the cache of folder listings.
        config: the class names. By default they are read from a file such as classes.txt.

    Returns:
        None if there are no class names.
    """
    tops = root, *folders.named(root, IMAGE_FOLDERS)
    candidates = (item for top in tops for item in folders.split_folders(top).items())
    splits = {name: path for name, path in candidates if folders.inputs(path, IMAGE_SUFFIXES)}
    inner = [*folders.named(root, (*LABEL_FOLDERS, *IMAGE_FOLDERS)), *splits.values()]
    inner.sort(key=lambda path: role(os.path.basename(path)) not in (None, "train"))
    homes = [root, *(home for top in inner for home in folders.below(top, 1))]
    if config is None and (file := _name_list(homes, folders)):
        config = _Config(file, _read_names(file), [root], folders)
    if config is None:
        return None
    parts = {split: _YoloSplit(config, [path]) for split, path in splits.items()}
    return Layout("yolo", root, parts or {WHOLE: _YoloSplit(config, [root])})


def _name_list(homes: list[str], folders: Folders) -> str | None:
    files = (folders.find(home, name) for home in homes for name in _NAME_LISTS)
    return next(filter(None, files), None)


def from_config(file: str, folders: Folders) -> Layout:
    """Return the layout that a data.yaml, or Darknet's obj.data, describes."""
    root, written = os.path.dirname(file), _parse(file)
    settings = {key.strip().lower(): value for key, value in written.items()}
    bases = [root]
    if isinstance(base := settings.get("path"), str) and base:
        found, moved = folders.locate([root], base)
        if found:
            bases.insert(1 if moved else 0, found)
    config = _Config(file, _names(file, settings, folders), bases, folders, is_yaml=True)
    if (shape := settings.get("kpt_shape")) is not None:
        if not (isinstance(shape, list) and shape[1:] in (["2"], ["3"])):
            raise InputError(f"{file}: kpt_shape must be [keypoints, 2] or [keypoints, 3].")
        config.keypoints = int(shape[1])

    parts = {}
    for key, value in written.items():
        entries = value if isinstance(value, list) else [value]
        is_list_file = isinstance(value, str) and suffix(value) in _TXT and key.lower() != "names"
        if not (is_split_folder(key) or is_list_file) or value in ("", "~", "null", "None", []):
            continue
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{file}: {key} must be a path, or a list of paths.")
        # Roboflow names a test split whether or not it exports one.
        if role(key) == "train" or any(folders.locate(bases, entry)[0] for entry in entries):
            parts[key] = _YoloSplit(config, entries)
        else:
            config.absent.append(f"{key}: {value}")
    if not parts and not config.absent:
        return find_by_class_list(root, folders, config)  # type: ignore[return-value]
    if not parts:
        raise InputError(f"{file}: it names no images that exist; expected `train: FOLDER`.")
    return Layout("yolo", root, parts)


def _parse(file: str) -> dict[str, Any]:
    if suffix(file) == ".data":
        rows = (line.partition("=") for _, line in read_lines(file) if not line.startswith("#"))
        return {key.strip(): value.strip() for key, _, value in rows}
    if not isinstance(settings := read_tree(file), dict):
        raise InputError(f"{file}: expected a mapping with `train` and `names`.")
    return settings


def _image_key(file: str) -> tuple[str, str]:
    """Return a label file's folder, and the key of its name without what tools add to it."""
    return os.path.dirname(file), name_key(_ADDED.sub("", stem(file)))


def _could_be_pose(values: list[float], columns: int) -> bool:
    """Return whether a row reads as a box followed by keypoints that lie in it."""
    x, y, w, h = values[:4]
    points = zip(values[4::columns], values[5::columns], strict=False)
    return len(values[4:]) % columns == 0 and all(
        abs(px - x) <= 0.6 * w and abs(py - y) <= 0.6 * h for px, py in points if px > 0 or py > 0
    )


def _keypoints(values: list[float], columns: int, width: int, height: int) -> list[float]:
    """Convert keypoints to pixels. With no visibility, one at 0, 0 or below is unlabelled."""
    if len(values) % columns:
        return [float("nan")]  # Not whole keypoints, which the collector reports.
    points = []
    for x, y, *visibility in batched(values, columns):
        points += [x * width, y * height, visibility[0] if visibility else 2 * (max(x, y) > 0)]
    return points


def _read_names(file: str) -> dict[int, str]:
    lines, names = read_lines(file), read_names(file)
    if lines[-1][0] != len(lines) and list(names.values()) == [name for _, name in lines]:
        raise InputError(f"{file}: a blank line leaves the classes' numbers unclear; remove it.")
    return names


def _names(file: str, settings: dict[str, Any], folders: Folders) -> dict[int, str]:
    names = settings.get("names")
    listed = isinstance(names, str) and names and folders.locate([os.path.dirname(file)], names)[0]
    names = _read_names(listed) if listed else names_in(names, file)
    if (count := settings.get("nc")) and number(count) != len(names):
        raise InputError(f"{file}: nc is {count}, but there are {len(names)} names.")
    return names


@dataclass
class _Config:
    file: str
    names: dict[int, str]
    bases: list[str]  # The folders that its paths may start from.
    folders: Folders
    is_yaml: bool = False  # A data.yaml outranks any class list beside the labels.
    keypoints: int = 0  # The numbers that a keypoint takes in a row; 0 without keypoints.
    absent: list[str] = field(default_factory=list)


@dataclass
class _YoloSplit:
    """The `Part` of one YOLO split."""

    config: _Config
    entries: list[str]  # Images, folders of them, or files that list them.
    _row_lengths: set[int] = field(default_factory=set)  # Of the rows that were read as polygons.
    _row_kinds: set[str] = field(default_factory=set)  # "polygon", "pose" or "either".

    def members(self) -> set[str]:
        return set(self._images(Collector())[0])

    def is_labelled(self) -> bool:
        labels = self._labels(*self._images(Collector()))[0]
        return any(map(read_lines, labels.values()))

    def read(self, collector: Collector) -> None:
        config = self.config
        for name in config.names.values():
            collector.category(name, config.file)
        for split in config.absent:
            collector.report(config.file, "split not found", split)
        images, walked = self._images(collector)
        if not images:
            raise InputError(f"{config.file}: there are no images in {', '.join(self.entries)}.")
        labels, orphans = self._labels(images, walked)
        if not labels:
            folder = self._label_folders(os.path.dirname(images[0]))[0]
            raise InputError(f"{config.file}: no image has a label file, such as in {folder}.")
        homes = dict.fromkeys(map(os.path.dirname, labels.values()))
        lists = {home: self._classes(home, collector) for home in homes}
        for image_id, image in enumerate(images, 1):
            size, boxes = image_size(image), []
            if file := labels.get(image):
                boxes = self._boxes(file, lists[os.path.dirname(file)], size, collector)
            else:
                collector.report(image, "no label file", "kept as a background image")
            collector.add(file or image, image_id, image, size, boxes)
        for file in orphans:
            collector.report(file, "annotation without picture skipped", "no such image")
        if len(self._row_lengths) == 1 and self._row_kinds in ({"pose"}, {"pose", "either"}):
            raise InputError(
                f"{config.file}: the rows look like a box and keypoints, not like polygons. "
                "Give the dataset a data.yaml with kpt_shape, such as `kpt_shape: [17, 2]`."
            )

    def _labels(self, images: list[str], walked: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return the label file of each image, and the label files in `walked` with no image."""
        folders, places = self.config.folders, cache(self._label_folders)
        labels: dict[str, str] = {}
        files = [file for top in walked for file in folders.walk(places(top)[0], _TXT)]
        keys = {name_key(stem(image)) for image in images}
        renamed = {_image_key(file): file for file in files if name_key(stem(file)) not in keys}
        for image in images:
            for place in places(os.path.dirname(image)):
                exact = folders.with_stem(place, stem(image), _TXT)
                if file := exact[0] if exact else renamed.get((place, name_key(stem(image)))):
                    labels.setdefault(image, file)
        orphans = sorted(set(files) - set(labels.values()))
        return labels, [file for file in orphans if not _NOT_LABELS.fullmatch(stem(file))]

    def _label_folders(self, folder: str) -> list[str]:
        folders = self.config.folders
        mirrored = folders.counterparts(folder, IMAGE_FOLDERS, ("labels", *LABEL_FOLDERS))
        root = self.config.bases[0]
        if not mirrored and folder.startswith(root + os.sep) and not folders.files(folder, _TXT):
            top = folder[len(root) :].split(os.sep)[1].lower()  # The image folder, of any name.
            if not is_split_folder(top) and not folders.named(root, IMAGE_FOLDERS):
                mirrored = folders.counterparts(folder, [top], LABEL_FOLDERS)
        return [*mirrored, *folders.named(folder, LABEL_FOLDERS), folder]

    def _classes(self, folder: str, collector: Collector) -> _Names:
        """Read the class list that is nearest to a folder of labels."""
        config, root = self.config, os.path.dirname(self.config.file)
        above = [str(x) for x in Path(folder).parents if x.is_relative_to(config.bases[0])]
        homes = [home for home in (folder, *above) if home != root or not config.is_yaml]
        file = _name_list(homes, config.folders) or config.file
        names = _read_names(file) if file != config.file and read_lines(file) else config.names
        if config.is_yaml and names != config.names:  # It may rename classes, but not renumber.
            keys = {class_key(name): key for key, name in config.names.items()}
            if any(keys.get(class_key(name), key) != key for key, name in names.items()):
                raise InputError(f"{file} and {config.file} number the classes differently.")
            file, names = config.file, config.names
        return file, {key: collector.category(name, file) for key, name in names.items()}

    def _images(self, collector: Collector) -> tuple[list[str], list[str]]:
        """Return the split's images, and the folders that were searched for them."""
        config, folders = self.config, self.config.folders
        images: dict[str, None] = {}
        walked = []
        for entry in self.entries:
            path, moved = folders.locate(config.bases, entry)
            if path is None:
                raise InputError(f"{config.file}: {entry} not found in {config.bases[0]}.")
            if moved:
                collector.report(config.file, "split found elsewhere", f"{entry} is {path}")
            if os.path.isdir(path):
                walked.append(path)
                found = folders.inputs(path, IMAGE_SUFFIXES)
            else:
                found = [path] if suffix(path) in IMAGE_SUFFIXES else list(self._listed(path))
            for image in found:
                if image in images:
                    collector.report(path, "repeated entry skipped", image)
                images[image] = None
        return list(images), walked

    def _listed(self, file: str) -> Iterator[str]:
        bases = [os.path.dirname(file), *self.config.bases]
        for n, line in read_lines(file):
            if image := self.config.folders.locate(bases, line.strip('"'))[0]:
                yield image
            elif not line.startswith("#"):
                raise InputError(f"{file}: image file not found for line {n}: {line}.")

    def _keypoint_columns(self, values: list[float]) -> int:
        """Return 3 if a row has keypoints with visibilities, and otherwise 0.

        The kind of any other long row is recorded, so that `read` can refuse keypoints without
        visibilities in place of taking them for polygons.
        """
        if len(values) < 6:
            return 0
        seen, fits = set(values[6::3]), [_could_be_pose(values, columns) for columns in (2, 3)]
        if len(values) % 3 == 1 and seen <= {0, 1, 2} and (2 in seen or fits[1]):
            return 3
        # Read as a point, a box's width and height seldom lie in the box, as a polygon's would.
        is_apart = not _could_be_pose([*values[:4], *values[2:4]], 2)
        self._row_lengths.add(len(values))
        self._row_kinds.add("polygon" if not any(fits) else "pose" if is_apart else "either")
        return 0

    def _boxes(self, file: str, names: _Names, size: Size, collector: Collector) -> list[Box]:
        boxes, (width, height), (names_file, classes) = [], size, names
        for n, line in read_lines(file):
            fields = line.partition("#")[0].replace(";", " ").split()
            # Among other separators, a comma inside a field is a decimal mark.
            fields = fields[0].split(",") if len(fields) == 1 else [f.strip(",") for f in fields]
            fields = [text for text in fields if text]
            if not fields:
                continue
            where, key = f"{file}: line {n}", number(fields[0])
            if key is None or key not in classes:
                raise InputError(
                    f"{where} has class {fields[0]!r}, which is not one of the {len(classes)} "
                    f"class numbers in {names_file}."
                )
            values = [value for value in map(number, fields[1:]) if value is not None]
            if len(values) < len(fields) - 1:
                raise InputError(f"{where} has a coordinate that is not a finite number: {line}")
            columns = self.config.keypoints or self._keypoint_columns(values)
            polygons = keypoints = None
            if columns:
                values, keypoints = values[:4], _keypoints(values[4:], columns, width, height)
            elif len(values) == 5:
                collector.report(file, "extra column ignored", f"line {n} ends in {fields[-1]}")
                values = values[:4]
            if len(values) < 4 or len(values) % 2:
                raise InputError(f"{where} is neither `class x y width height` nor a polygon.")
            if max(values) > _LARGEST:
                raise InputError(f"{where} is in pixels; coordinates must be from 0 to 1.")
            if len(values) == 4:
                x, y, w, h = values
                x0, y0, x1, y1 = x - w / 2, y - h / 2, x + w / 2, y + h / 2
            else:
                x0, y0, x1, y1 = (end(values[axis::2]) for end in (min, max) for axis in (0, 1))
                polygons = [[value * size[i % 2] for i, value in enumerate(values)]]
            corners = x0 * width, y0 * height, x1 * width, y1 * height
            box = Box(f"line {n}", classes[int(key)], corners)
            boxes.append(box._replace(segmentation=polygons, keypoints=keypoints))
        return boxes
