"""YOLO: one text file a picture, and a file that names the classes and the splits."""

import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...utils.class_names import class_key, names_in, read_names
from ...utils.text import number, read_bytes, read_lines, read_tree
from .collector import Box, Collector
from .folders import LABEL_FOLDERS, PICTURE_FOLDERS, Folders, name_key, stem, suffix
from .images import IMAGE_SUFFIXES, image_size
from .splits import WHOLE, Layout, is_split_folder, role

__all__ = ["CONFIG_SUFFIXES", "find", "find_bare", "from_config"]

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_TXT = (".txt",)
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml")
_HAS_NAMES = re.compile(rb"""(?<!\w)names["']?\s*[:=]""", re.IGNORECASE)
# What tools add to an image's name: Label Studio's upload id, or the image's own suffix.
_ADDED = re.compile(rf"(?i)^[0-9a-f]{{8}}(-|__)|({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$")
_NOT_LABELS = re.compile("(?i)classes|readme.*")
_LARGEST = 2.0  # Coordinates are shares of the picture's size; beyond this they must be pixels.


def find(root: str, folders: Folders) -> Layout | None:
    """The layout of a folder with a data.yaml, by that or another name."""
    files = folders.files(root, CONFIG_SUFFIXES)
    configs = [file for file in files if stem(file).lower() == "data"] or [
        # The zeros are those of UTF-16.
        file
        for file in files
        if _HAS_NAMES.search(read_bytes(file, head=2**20).replace(b"\0", b""))
    ]
    if len(configs) > 1:
        raise InputError(f"{root}: give one of these data sets: {', '.join(configs)}.")
    return from_config(configs[0], folders) if configs else None


def find_bare(root: str, folders: Folders, config: "_Config | None" = None) -> Layout | None:
    """The layout of a folder whose list of names says nothing of splits, as LabelImg leaves it."""
    splits = {
        name: path
        for top in (root, *folders.named(root, PICTURE_FOLDERS))
        for path in folders.subfolders(top)
        if is_split_folder(name := os.path.basename(path)) and folders.inputs(path, IMAGE_SUFFIXES)
    }
    inner = [*folders.named(root, (*LABEL_FOLDERS, *PICTURE_FOLDERS)), *splits.values()]
    inner.sort(key=lambda path: role(os.path.basename(path)) not in (None, "train"))
    homes = [root, *(home for top in inner for home in folders.below(top, 1))]
    if config is None and (file := _name_list(homes, folders)):
        config = _Config(file, _read_names(file), [root], folders)
    if config is None:
        return None
    parts = {split: _Split(config, [path]) for split, path in splits.items()}
    return Layout("yolo", root, parts or {WHOLE: _Split(config, [root])})


def _name_list(homes: list[str], folders: Folders) -> str | None:
    files = (folders.find(home, name) for home in homes for name in _NAME_LISTS)
    return next(filter(None, files), None)


def from_config(file: str, folders: Folders) -> Layout:
    """The layout that a data.yaml, or Darknet's obj.data, describes."""
    root, written = os.path.dirname(file), _parse(file)
    settings = {key.strip().lower(): value for key, value in written.items()}
    bases = [root]
    if isinstance(base := settings.get("path"), str) and base:
        found, moved = folders.locate([root], base)
        if found:
            bases.insert(1 if moved else 0, found)
    config = _Config(file, _names(file, settings, folders), bases, folders, is_stated=True)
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
            parts[key] = _Split(config, entries)
        else:
            config.absent.append(f"{key}: {value}")
    if not parts and not config.absent:
        return find_bare(root, folders, config)  # type: ignore[return-value]
    if not parts:
        raise InputError(f"{file}: it names no pictures that exist; expected `train: FOLDER`.")
    return Layout("yolo", root, parts)


def _parse(file: str) -> dict[str, Any]:
    if suffix(file) == ".data":
        rows = (line.partition("=") for _, line in read_lines(file) if not line.startswith("#"))
        return {key.strip(): value.strip() for key, _, value in rows}
    if not isinstance(settings := read_tree(file), dict):
        raise InputError(f"{file}: expected a mapping with `train` and `names`.")
    return settings


def _plain(file: str) -> tuple[str, str]:
    return os.path.dirname(file), name_key(_ADDED.sub("", stem(file)))


def _could_be_pose(values: list[float], columns: int) -> bool:
    """Whether a row reads as a box, and then keypoints that lie in it."""
    x, y, w, h = values[:4]
    points = zip(values[4::columns], values[5::columns], strict=False)
    return len(values[4:]) % columns == 0 and all(
        abs(px - x) <= 0.6 * w and abs(py - y) <= 0.6 * h for px, py in points if px > 0 or py > 0
    )


def _keypoints(values: list[float], columns: int, width: int, height: int) -> list[float]:
    """In pixels. Without a visibility, a keypoint is unlabelled if it is at 0, 0 or below."""
    if len(values) % columns:
        return [float("nan")]  # Not whole keypoints, which the collector reports.
    points = (values[i : i + columns] for i in range(0, len(values), columns))
    return [
        value
        for x, y, *seen in points
        for value in (x * width, y * height, seen[0] if seen else 2 * (max(x, y) > 0))
    ]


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
    is_stated: bool = False  # It is a data.yaml, and no list beside the labels outranks it.
    keypoints: int = 0  # The numbers that a keypoint takes in a row; 0 without keypoints.
    absent: list[str] = field(default_factory=list)


@dataclass
class _Split:
    config: _Config
    entries: list[str]  # Images, folders of them, or files that list them.
    _lengths: set[int] = field(default_factory=set)  # Of the rows that were taken for polygons.
    _readings: set[str] = field(default_factory=set)  # What those rows look like.

    def members(self) -> set[str]:
        return set(self._pictures(Collector(require_images=True))[0])

    def is_labelled(self) -> bool:
        labels = self._labels(*self._pictures(Collector(require_images=True)))[0]
        return any(map(read_lines, labels.values()))

    def read(self, collector: Collector) -> None:
        config = self.config
        for name in config.names.values():
            collector.category(name, config.file)
        for split in config.absent:
            collector.note(config.file, "split not found", split)
        pictures, walked = self._pictures(collector)
        if not pictures:
            raise InputError(f"{config.file}: there are no pictures in {', '.join(self.entries)}.")
        labels, orphans = self._labels(pictures, walked)
        if not labels:
            folder = self._label_folders(os.path.dirname(pictures[0]))[0]
            raise InputError(f"{config.file}: no picture has a label file, such as in {folder}.")
        homes = dict.fromkeys(map(os.path.dirname, labels.values()))
        lists = {home: self._classes(home, collector) for home in homes}
        for image_id, picture in enumerate(pictures, 1):
            size, boxes = image_size(picture), []
            if file := labels.get(picture):
                boxes = self._boxes(file, *lists[os.path.dirname(file)], size, collector)
            else:
                collector.note(picture, "no label file", "kept as a background picture")
            collector.add(file or picture, image_id, picture, size, boxes)
        for file in orphans:
            collector.note(file, "annotation without picture skipped", "no such picture")
        if len(self._lengths) == 1 and self._readings in ({"pose"}, {"pose", "either"}):
            raise InputError(
                f"{config.file}: the rows look like a box and keypoints, not like polygons. "
                "Give the dataset a data.yaml with kpt_shape, such as `kpt_shape: [17, 2]`."
            )

    def _labels(self, pictures: list[str], walked: list[str]) -> tuple[dict[str, str], list[str]]:
        """Each image's label file, and those of no image. A list may leave images out."""
        folders, places = self.config.folders, cache(self._label_folders)
        labels: dict[str, str] = {}
        files = [file for top in walked for file in folders.walk(places(top)[0], _TXT)]
        keys = {name_key(stem(picture)) for picture in pictures}
        spare = {_plain(file): [file] for file in files if name_key(stem(file)) not in keys}
        for picture in pictures:
            for place in places(os.path.dirname(picture)):
                name = stem(picture)
                if found := folders.with_stem(place, name, _TXT) or spare.get(
                    (place, name_key(name))
                ):
                    labels.setdefault(picture, found[0])
        orphans = sorted(set(files) - set(labels.values()))
        return labels, [file for file in orphans if not _NOT_LABELS.fullmatch(stem(file))]

    def _label_folders(self, folder: str) -> list[str]:
        folders = self.config.folders
        mirrored = folders.counterparts(folder, PICTURE_FOLDERS, ("labels", *LABEL_FOLDERS))
        root = self.config.bases[0]
        if not mirrored and folder.startswith(root + os.sep) and not folders.files(folder, _TXT):
            top = folder[len(root) :].split(os.sep)[1].lower()  # The images' may have any name.
            if not is_split_folder(top) and not folders.named(root, PICTURE_FOLDERS):
                mirrored = folders.counterparts(folder, [top], LABEL_FOLDERS)
        return [*mirrored, *folders.named(folder, LABEL_FOLDERS), folder]

    def _classes(self, folder: str, collector: Collector) -> tuple[str, dict[int, int]]:
        """The list of names that is nearest to a folder of labels, and its classes by number."""
        config, root = self.config, os.path.dirname(self.config.file)
        above = [str(x) for x in Path(folder).parents if x.is_relative_to(config.bases[0])]
        homes = [home for home in (folder, *above) if home != root or not config.is_stated]
        file = _name_list(homes, config.folders) or config.file
        names = _read_names(file) if file != config.file and read_lines(file) else config.names
        if config.is_stated and names != config.names:  # It may rename classes, but not renumber.
            keys = {class_key(name): key for key, name in config.names.items()}
            if any(keys.get(class_key(name), key) != key for key, name in names.items()):
                raise InputError(f"{file} and {config.file} number the classes differently.")
            file, names = config.file, config.names
        return file, {key: collector.category(name, file) for key, name in names.items()}

    def _pictures(self, collector: Collector) -> tuple[list[str], list[str]]:
        """The split's pictures, and the folders that were searched for them."""
        config, folders = self.config, self.config.folders
        pictures: dict[str, None] = {}
        walked = []
        for entry in self.entries:
            path, moved = folders.locate(config.bases, entry)
            if path is None:
                raise InputError(f"{config.file}: {entry} not found in {config.bases[0]}.")
            if moved:
                collector.note(config.file, "split found elsewhere", f"{entry} is {path}")
            if os.path.isdir(path):
                walked.append(path)
                found = folders.inputs(path, IMAGE_SUFFIXES)
            else:
                found = [path] if suffix(path) in IMAGE_SUFFIXES else self._listed(path)
            for picture in found:
                if picture in pictures:
                    collector.note(path, "repeated entry skipped", picture)
                pictures[picture] = None
        return list(pictures), walked

    def _listed(self, file: str) -> list[str]:
        bases, pictures = [os.path.dirname(file), *self.config.bases], []
        for n, line in read_lines(file):
            picture, _ = self.config.folders.locate(bases, line.strip('"'))
            if picture:
                pictures.append(picture)
            elif not line.startswith("#"):
                raise InputError(f"{file}: image file not found for line {n}: {line}.")
        return pictures

    def _columns(self, values: list[float]) -> int:
        """3 for a row with keypoints' visibilities. Any other long row is noted for `read`."""
        if len(values) < 6:
            return 0
        seen, fits = set(values[6::3]), [_could_be_pose(values, columns) for columns in (2, 3)]
        if len(values) % 3 == 1 and seen <= {0, 1, 2} and (2 in seen or fits[1]):
            return 3
        # A polygon's second corner lies among the others, and a box's size seldom does.
        is_apart = not _could_be_pose([*values[:4], *values[2:4]], 2)
        self._lengths.add(len(values))
        self._readings.add("polygon" if not any(fits) else "pose" if is_apart else "either")
        return 0

    def _boxes(
        self,
        file: str,
        names: str,
        index: dict[int, int],
        size: tuple[int, int],
        collector: Collector,
    ) -> list[Box]:
        boxes, (width, height) = [], size
        for n, line in read_lines(file):
            fields = line.partition("#")[0].replace(";", " ").split()
            # Among other separators, a comma inside a field is a decimal mark.
            fields = fields[0].split(",") if len(fields) == 1 else [f.strip(",") for f in fields]
            fields = [text for text in fields if text]
            if not fields:
                continue
            where, key = f"{file}: line {n}", number(fields[0])
            if key is None or key not in index:
                raise InputError(
                    f"{where} has class {fields[0]!r}, which is not one of the {len(index)} "
                    f"class numbers in {names}."
                )
            values = [value for value in map(number, fields[1:]) if value is not None]
            if len(values) < len(fields) - 1:
                raise InputError(f"{where} has a coordinate that is not a finite number: {line}")
            columns, polygons, keypoints = (
                self.config.keypoints or self._columns(values),
                None,
                None,
            )
            if columns:
                values, keypoints = values[:4], _keypoints(values[4:], columns, width, height)
            elif len(values) == 5:
                collector.note(file, "extra column ignored", f"line {n} ends in {fields[-1]}")
                values = values[:4]
            if len(values) < 4 or len(values) % 2:
                raise InputError(f"{where} is neither `class x y width height` nor a polygon.")
            if max(values) > _LARGEST:
                raise InputError(f"{where} is in pixels; coordinates must be from 0 to 1.")
            xs, ys = values[::2], values[1::2]
            if len(values) == 4:
                x, y, w, h = values
                x0, y0, x1, y1 = x - w / 2, y - h / 2, x + w / 2, y + h / 2
            else:
                x0, y0, x1, y1 = min(xs), min(ys), max(xs), max(ys)
                polygons = [[value * size[i % 2] for i, value in enumerate(values)]]
            corners = x0 * width, y0 * height, x1 * width, y1 * height
            box = Box(f"line {n}", index[int(key)], corners)
            boxes.append(box._replace(segmentation=polygons, keypoints=keypoints))
        return boxes
