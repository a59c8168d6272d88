"""Pascal VOC: one XML file a picture."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from xml.etree import ElementTree

from ...errors import InputError
from ...utils.text import flag, number, read_lines, read_text
from .collector import Box, Collector
from .folders import LABEL_FOLDERS, PICTURE_FOLDERS, Folders, name_key, stem, suffix
from .images import IMAGE_SUFFIXES
from .splits import WHOLE, Layout, is_split_folder

__all__ = ["find_listed", "find_loose", "has_xml"]

XML = (".xml",)
# A row of a per-class split file: an id, then whether the class is in the picture.
_FLAGGED = re.compile(r"(.*?)[\s,;]+(?:-1|0|1)")


def find_listed(root: str, folders: Folders) -> Layout | None:
    """The layout of a folder with Annotations/, and split files in ImageSets/."""
    annotations = folders.named(root, LABEL_FOLDERS)
    sets = folders.find(root, "ImageSets/Main") or folders.find(root, "ImageSets")
    files = {stem(file): file for file in folders.files(sets, (".txt",))} if sets else {}
    annotations = [folder for folder in annotations if any(folders.walk(folder, XML))]
    if not (annotations and files):
        return None
    files = {name: file for name, file in files.items() if not _is_per_class(name, files)}
    every = list(files.values())
    parts = {name: _Listed(file, every, annotations[0], folders) for name, file in files.items()}
    return Layout("voc", root, parts)


def has_xml(folder: str, folders: Folders) -> bool:
    """Whether XML lies beside pictures here, or in folders such as train/ or Annotations/."""
    if folders.files(folder, XML) and (
        folders.pictures(folder) or folders.named(folder, PICTURE_FOLDERS)
    ):
        return True
    return any(
        folders.files(child, XML) or has_xml(child, folders)
        for child in folders.subfolders(folder)
        if is_split_folder(name := os.path.basename(child)) or name.lower() in LABEL_FOLDERS
    )


def find_loose(root: str, folders: Folders) -> Layout:
    """The layout of all the XML files under `root`, split by the folders that they are in."""
    groups = defaultdict(list)
    for file in folders.walk(root, XML):
        parents = file[len(root) :].split(os.sep)[:-1]
        groups[next(filter(is_split_folder, parents), WHOLE)].append(file)
    if WHOLE in groups and len(groups) > 1:
        groups["default"] = groups.pop(WHOLE)
    parts = {name: _Loose(files, root, folders) for name, files in groups.items()}
    return Layout("voc", root, parts)


def _is_per_class(name: str, files: dict[str, str]) -> bool:
    """Whether this is a file such as cat_train.txt, which lists the pictures of train.txt."""
    if "_" not in name or name.rpartition("_")[2] not in files:
        return False
    return all(_FLAGGED.fullmatch(line) for _, line in read_lines(files[name])[:100])


@dataclass
class _Listed:
    """The pictures that a split file lists."""

    file: str
    split_files: list[str]
    annotations: str
    folders: Folders

    def members(self) -> set[str]:
        return {xml or line for line, xml in self._rows(self.file)}

    def is_labelled(self) -> bool:
        return any(xml and _has_objects(xml) for _, xml in self._rows(self.file))

    def read(self, collector: Collector) -> None:
        reader, seen = _Reader(collector, self.folders, os.path.dirname(self.annotations)), set()
        for line, xml in self._rows(self.file):
            if xml is None:
                raise InputError(
                    f"{self.file}: annotation file not found for {line!r} in {self.annotations}."
                )
            if xml in seen:
                collector.note(self.file, "repeated entry skipped", line)
            else:
                seen.add(xml)
                reader.read(xml, _identifier(xml, self.annotations))
        if not seen:
            raise InputError(f"{self.file}: the split file lists no pictures.")
        collector.sort_classes()

        unlisted = set(self.folders.walk(self.annotations, XML)) - seen
        for file in self.split_files:
            if unlisted and file != self.file:
                unlisted -= {xml for _, xml in self._rows(file)}
        for xml in sorted(unlisted):
            collector.note(xml, "annotation in no split", "no split file lists it")

    def _rows(self, file: str) -> list[tuple[str, str | None]]:
        """Each line of a split file, with the XML file that it means."""
        lines = [line for _, line in read_lines(file)]
        # "photo 1" may be an id, or an id and a flag. A file has flags on all rows or none.
        flagged = [_FLAGGED.fullmatch(line) for line in lines]
        if all(flagged) and not all(map(self._annotation, lines)):
            bare = [match[1] for match in flagged if match]
            lines = bare if any(map(self._annotation, bare)) else lines
        rows = [(line, self._annotation(line)) for line in lines]
        return [(line, xml) for line, xml in rows if xml or not line.startswith("#")]

    def _annotation(self, entry: str) -> str | None:
        """The XML file of an id, or of a picture's name or path written in its place."""
        entry = entry.strip('"')
        found = self.folders.find(self.annotations, f"{entry}.xml")
        if found is None and suffix(entry) in IMAGE_SUFFIXES + XML:
            found, _ = self.folders.locate([self.annotations], f"{os.path.splitext(entry)[0]}.xml")
        return found


@dataclass
class _Loose:
    """XML files that no split file lists."""

    files: list[str]
    root: str
    folders: Folders

    def members(self) -> set[str]:
        return set(self.files)

    def is_labelled(self) -> bool:
        return any(map(_has_objects, self.files))

    def read(self, collector: Collector) -> None:
        reader = _Reader(collector, self.folders, self.root)
        base = os.path.commonpath({os.path.dirname(file) for file in self.files})
        for file in self.files:
            reader.read(file, _identifier(file, base))
        collector.sort_classes()

        # LabelImg saves no file for a picture that nobody has labelled yet, so these cannot be
        # taken for background.
        used = {record["file_name"] for record in collector.records}
        annotated = {name_key(stem(file)) for file in self.folders.walk(self.root, XML)}
        for folder in sorted({os.path.dirname(picture) for picture in used}):
            # A folder of pictures alone may serve other splits too.
            elsewhere = set() if self.folders.files(folder, XML) else annotated
            for picture in self.folders.pictures(folder):
                if picture not in used and name_key(stem(picture)) not in elsewhere:
                    collector.note(picture, "picture without annotation skipped", "no XML file")


def _has_objects(xml: str) -> bool:
    return _parse(xml).find("object") is not None


def _identifier(xml: str, folder: str) -> str:
    return xml[len(folder) :].lstrip(os.sep)[: -len(".xml")].replace(os.sep, "/")


@dataclass
class _Reader:
    """Reads XML files into a collector."""

    collector: Collector
    folders: Folders
    root: str
    _picture_folders: dict[str, list[str]] = field(default_factory=dict)

    def read(self, file: str, image_id: str) -> None:
        root = _parse(file)
        objects = root.findall("object")  # Not iter: a person's <part>s are not objects.
        if root.tag == "annotations" and root.find("image") is not None:
            raise InputError(f"{file}: this is CVAT's own XML. Export as VOC, COCO or YOLO.")
        picture, found = self._picture(file, (root.findtext("filename") or "").strip())
        if root.tag != "annotation" and not objects:
            detail = f"not a VOC annotation; its root element is <{root.tag}>"
            if found:
                raise InputError(f"{file}: {detail}.")
            self.collector.note(file, "file skipped", detail)
            return
        if not objects and root.find(".//bndbox") is not None:
            raise InputError(f"{file}: its boxes are not in <object> elements under the root.")
        boxes = [self._box(file, f"object {n}", element) for n, element in enumerate(objects, 1)]
        stated = number(root.findtext("size/width")), number(root.findtext("size/height"))
        size = self.collector.size(file, picture, found, stated, boxes)
        self.collector.add(file, image_id, picture, size, boxes)

    def _box(self, file: str, label: str, element: ElementTree.Element) -> Box:
        name, box = element.findtext("name") or "", element.find("bndbox")
        if not name.strip():
            raise InputError(f"{file}: {label} has no <name>.")
        if box is None:
            raise InputError(f"{file}: {label} has no <bndbox>.")
        values = []
        for tag in ("xmin", "ymin", "xmax", "ymax"):
            text = box.findtext(tag)
            if (value := number(text)) is None:
                cause = "missing" if text is None else f"not a finite number: {text!r}"
                raise InputError(f"{file}: coordinate {tag} of {label} is {cause}.")
            values.append(value)
        x0, y0, x1, y1 = values
        # Pixels are counted from 1 and both ends are included, so the lower end moves by one.
        x0, x1 = (x0 - 1, x1) if x0 <= x1 else (x0, x1 - 1)
        y0, y1 = (y0 - 1, y1) if y0 <= y1 else (y0, y1 - 1)
        difficult = flag(element.findtext("difficult"), f"{file}: <difficult> of {label}")
        angle = element.findtext("attributes/attribute[name='rotation']/value")
        category = self.collector.category(name, file)
        return Box(label, category, (x0, y0, x1, y1), difficult, rotation=number(angle))

    def _picture(self, file: str, stated: str) -> tuple[str, bool]:
        """The picture's path, and whether it exists.

        The XML file's own name counts first, since renaming files leaves <filename> behind.
        """
        stated, name = stated.replace("\\", "/").rpartition("/")[2], stem(file)
        places = self._places(os.path.dirname(file), name + (suffix(stated) or ".jpg"))
        for place in places:
            found = self.folders.with_stem(place, name, IMAGE_SUFFIXES)
            if len(found) > 1:
                found = [path for path in found if suffix(path) == suffix(stated)] or found
            if len(found) > 1:
                raise InputError(f"{file}: cannot tell which it annotates: {' or '.join(found)}.")
            if found:
                return found[0], True
        # A <filename> that has an XML file of its own is a leftover from copying that file.
        orphan = not self.folders.with_stem(os.path.dirname(file), stem(stated), XML)
        for other in (name, stated) if orphan else (name,):  # a.jpg.xml annotates a.jpg.
            if suffix(other) in IMAGE_SUFFIXES and (path := self.folders.locate(places, other)[0]):
                if other != name:
                    self.collector.note(file, "picture found by another name", path)
                return path, True
        folder = os.path.dirname(file)
        if len(places) == 1 and os.path.basename(folder).lower() in LABEL_FOLDERS:
            return os.path.join(os.path.dirname(folder), "JPEGImages", f"{name}.jpg"), False
        return os.path.join(places[min(1, len(places) - 1)], f"{name}.jpg"), False

    def _places(self, folder: str, first: str) -> list[str]:
        """The folders that may hold the images of the XML files in `folder`, such as `first`."""
        if folder not in self._picture_folders:
            places = [
                folder,
                *self.folders.counterparts(folder, LABEL_FOLDERS, PICTURE_FOLDERS),
                *self.folders.named(folder, PICTURE_FOLDERS),
            ]
            parent, name = os.path.split(folder)
            if name.lower() in LABEL_FOLDERS and self.folders.pictures(parent):
                places.append(parent)
            if is_split_folder(name):  # annotations/train beside one folder of all pictures
                places += self.folders.counterparts(parent, LABEL_FOLDERS, PICTURE_FOLDERS)
            if not any(map(self.folders.pictures, places)):
                places += self.folders.holding(self.root, first, folder[len(self.root) :])
            self._picture_folders[folder] = places
        return self._picture_folders[folder]


def _parse(file: str) -> ElementTree.Element:
    """The root element, with tags in lower case and out of their namespaces."""
    try:
        # ElementTree fetches no external entity, and expat limits the growth of internal ones.
        root = ElementTree.fromstring(read_text(file).lstrip())
    except (ElementTree.ParseError, UnicodeError) as error:
        raise InputError(f"{file}: malformed or truncated XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
