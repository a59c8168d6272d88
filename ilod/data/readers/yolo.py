"""YOLO: one text file a picture, and a file that names the classes and the splits."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ...errors import InputError
from ...limits import require_modest_yaml
from .collector import Box, Collector
from .folders import LABEL_FOLDERS, PICTURE_FOLDERS, Folders, name_key, stem, suffix
from .images import IMAGE_SUFFIXES, image_size
from .splits import WHOLE, Layout, is_split_folder, role
from .text import number, read_bytes, read_lines

__all__ = ["CONFIG_SUFFIXES", "find", "find_bare", "from_config"]

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_TXT = (".txt",)
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_HAS_NAMES = re.compile(rb"""(?<!\w)names["']?\s*[:=]""", re.IGNORECASE)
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


def find_bare(root: str, folders: Folders) -> Layout | None:
    """The layout of a folder with only a list of names, as LabelImg and Label Studio leave it."""
    splits = {
        name: path
        for top in (root, *folders.named(root, PICTURE_FOLDERS))
        for path in folders.subfolders(top)
        if is_split_folder(name := os.path.basename(path)) and folders.inputs(path, IMAGE_SUFFIXES)
    }
    for folder in (root, *folders.named(root, LABEL_FOLDERS), *splits.values()):
        for name in _NAME_LISTS:
            if file := folders.find(folder, name):
                config = _Config(file, _read_names(file), [root], folders)
                parts = {split: _Split(config, [path]) for split, path in splits.items()}
                return Layout("yolo", root, parts or {WHOLE: _Split(config, [root])})
    return None


def from_config(file: str, folders: Folders) -> Layout:
    """The layout that a data.yaml, or Darknet's obj.data, describes."""
    root, written = os.path.dirname(file), _parse(file)
    settings = {key.strip().lower(): value for key, value in written.items()}
    bases = [root]
    if isinstance(base := settings.get("path"), str) and base:
        found, moved = folders.locate([root], base)
        if found:
            bases.insert(1 if moved else 0, found)
    config = _Config(file, _names(file, settings, folders), bases, folders)
    config.keypoints = _keypoint_columns(file, settings.get("kpt_shape"))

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
    if not parts:
        raise InputError(f"{file}: it names no pictures that exist; expected `train: FOLDER`.")
    return Layout("yolo", root, parts)


def _parse(file: str) -> dict[str, Any]:
    if suffix(file) == ".data":
        rows = (line.partition("=") for _, line in read_lines(file) if not line.startswith("#"))
        return {key.strip(): value.strip() for key, _, value in rows}
    try:
        require_modest_yaml(text := read_bytes(file, "settings"), file)
        # BaseLoader builds only lists, dicts and strings, so classes like `no` and `007` survive.
        settings = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"{file}: malformed YAML, or not saved as UTF-8: {cause}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{file}: expected a mapping with `train` and `names`.")
    return settings


def _keypoint_columns(file: str, shape: Any) -> int:
    if shape is None:
        return 0
    if not (isinstance(shape, list) and shape[1:] in (["2"], ["3"])):
        raise InputError(f"{file}: kpt_shape must be [keypoints, 2] or [keypoints, 3].")
    return int(shape[1])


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
    lines = read_lines(file)
    if lines and lines[-1][0] != len(lines):
        raise InputError(f"{file}: a blank line leaves the classes' numbers unclear; remove it.")
    return dict(enumerate(name for _, name in lines))


def _names(file: str, settings: dict[str, Any], folders: Folders) -> dict[int, str]:
    names = settings.get("names")
    if isinstance(names, str) and names:
        listed, _ = folders.locate([os.path.dirname(file)], names)
        names = _read_names(listed) if listed else None
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (
        isinstance(names, dict)
        and names
        and all(str(key).isdecimal() and isinstance(name, str) for key, name in names.items())
    ):
        raise InputError(f"{file}: `names` must list the classes, or map numbers to them.")
    if (count := settings.get("nc")) and number(count) != len(names):
        raise InputError(f"{file}: nc is {count}, but there are {len(names)} names.")
    return dict(sorted((int(key), name) for key, name in names.items()))


@dataclass
class _Config:
    file: str
    names: dict[int, str]
    bases: list[str]  # The folders that its paths may start from.
    folders: Folders
    keypoints: int = 0  # The numbers that a keypoint takes in a row; 0 without keypoints.
    absent: list[str] = field(default_factory=list)


@dataclass
class _Split:
    config: _Config
    entries: list[str]  # Folders of pictures, or files that list pictures.

    def members(self) -> set[str]:
        return set(self._pictures(Collector(require_images=True))[0])

    def read(self, collector: Collector) -> None:
        config, folders = self.config, self.config.folders
        index = {key: collector.category(name, config.file) for key, name in config.names.items()}
        for split in config.absent:
            collector.note(config.file, "split not found", split)
        pictures, walked = self._pictures(collector)
        if not pictures:
            raise InputError(f"{config.file}: there are no pictures in {', '.join(self.entries)}.")
        homes = dict.fromkeys([*map(os.path.dirname, pictures), *walked])
        places = {home: self._label_folders(home) for home in homes}
        used = set()
        for image_id, picture in enumerate(pictures, 1):
            found = (
                file
                for place in places[os.path.dirname(picture)]
                for file in folders.with_stem(place, stem(picture), _TXT)
            )
            size, boxes = image_size(picture), []
            if file := next(found, None):
                used.add(file)
                boxes = self._boxes(file, index, size, collector)
            else:
                collector.note(picture, "no label file", "kept as a background picture")
            collector.add(file or picture, image_id, picture, size, boxes)
        if not used:
            folder = places[os.path.dirname(pictures[0])][0]
            raise InputError(f"{config.file}: no picture has a label file, such as in {folder}.")

        # A list file may leave pictures out on purpose, so only whole folders are checked.
        for top in walked:
            for file in folders.walk(places[top][0], _TXT):
                name = name_key(os.path.basename(file))
                if file not in used and name not in _NAME_LISTS and not name.startswith("readme"):
                    collector.note(file, "annotation without picture skipped", "no such picture")

    def _label_folders(self, folder: str) -> list[str]:
        folders = self.config.folders
        mirrored = folders.counterparts(folder, PICTURE_FOLDERS, ("labels", *LABEL_FOLDERS))
        return [*mirrored, *folders.named(folder, LABEL_FOLDERS), folder]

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
                found = self._listed(path)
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

    def _boxes(
        self, file: str, index: dict[int, int], size: tuple[int, int], collector: Collector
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
                    f"class numbers in {self.config.file}."
                )
            values = [value for value in map(number, fields[1:]) if value is not None]
            if len(values) < len(fields) - 1:
                raise InputError(f"{where} has a coordinate that is not a finite number: {line}")
            if len(values) == 5 and not self.config.keypoints:
                collector.note(file, "extra column ignored", f"line {n} ends in {fields[-1]}")
            polygons = keypoints = None
            if self.config.keypoints:
                keypoints = _keypoints(values[4:], self.config.keypoints, width, height)
            if len(values) == 5 or self.config.keypoints:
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
