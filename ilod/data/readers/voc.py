"""The reader for Pascal VOC, which has one XML file for each image."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from xml.etree import ElementTree

from ...errors import InputError
from ...utils.text import flag, number, read_lines, read_text
from .collector import Box, Collector
from .folders import IMAGE_FOLDERS, LABEL_FOLDERS, Folders, name_key, stem, suffix
from .images import IMAGE_SUFFIXES
from .splits import WHOLE, Layout, is_split_folder

__all__ = ["find_listed", "find_unlisted", "has_xml"]

XML = (".xml",)
# A row of a per-class split file: an id, then whether the class is in the image.
_FLAGGED = re.compile(r"(.*?)[\s,;]+(?:-1|0|1)")


def find_listed(root: str, folders: Folders) -> Layout | None:
    """Return the layout of a folder with Annotations/ and split files in ImageSets/, or None."""
    annotations = folders.named(root, LABEL_FOLDERS)
    sets = folders.find(root, "ImageSets/Main") or folders.find(root, "ImageSets")
    files = {stem(file): file for file in folders.files(sets, (".txt",))} if sets else {}
    annotations = [folder for folder in annotations if any(folders.walk(folder, XML))]
    if not (annotations and files):
        return None
    files = {name: file for name, file in files.items() if not _is_per_class(name, files)}
    lists = list(files.values())
    parts = {
        name: _ListedSplit(file, lists, annotations[0], folders) for name, file in files.items()
    }
    return Layout("voc", root, parts)


def has_xml(folder: str, folders: Folders) -> bool:
    """Return whether XML files lie beside images, or in subfolders like train/ or Annotations/."""
    has_images = folders.images(folder) or folders.named(folder, IMAGE_FOLDERS)
    if has_images and folders.files(folder, XML):
        return True
    return any(
        folders.files(child, XML) or has_xml(child, folders)
        for child in folders.subfolders(folder)
        if is_split_folder(name := os.path.basename(child)) or name.lower() in LABEL_FOLDERS
    )


def find_unlisted(root: str, folders: Folders) -> Layout:
    """Return the layout of all XML files under `root`, split by the folders that they are in."""
    groups = defaultdict(list)
    for file in folders.walk(root, XML):
        parents = file[len(root) :].split(os.sep)[:-1]
        groups[next(filter(is_split_folder, parents), WHOLE)].append(file)
    if WHOLE in groups and len(groups) > 1:
        groups["default"] = groups.pop(WHOLE)
    parts = {name: _UnlistedSplit(files, root, folders) for name, files in groups.items()}
    return Layout("voc", root, parts)


def _is_per_class(name: str, files: dict[str, str]) -> bool:
    """Return whether this is a file such as cat_train.txt, which flags the rows of train.txt."""
    if "_" not in name or name.rpartition("_")[2] not in files:
        return False
    return all(_FLAGGED.fullmatch(line) for _, line in read_lines(files[name])[:100])


@dataclass
class _ListedSplit:
    """The `Part` of the images that a split file lists."""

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
                cause = f"annotation file not found for {line!r} in {self.annotations}"
                raise InputError(f"{self.file}: {cause}.")
            if xml in seen:
                collector.report(self.file, "repeated entry skipped", line)
            else:
                reader.read(xml, _image_id(xml, self.annotations))
            seen.add(xml)
        if not seen:
            raise InputError(f"{self.file}: the split file lists no images.")
        collector.sort_classes()

        unlisted = set(self.folders.walk(self.annotations, XML)) - seen
        for file in self.split_files:
            if unlisted and file != self.file:
                unlisted -= {xml for _, xml in self._rows(file)}
        for xml in sorted(unlisted):
            collector.report(xml, "annotation in no split", "no split file lists it")

    def _rows(self, file: str) -> list[tuple[str, str | None]]:
        """Return each line of a split file, with its XML file or None."""
        lines = [line for _, line in read_lines(file)]
        # "photo 1" may be an id, or an id and a flag. A file has flags on all rows or none.
        flagged = [_FLAGGED.fullmatch(line) for line in lines]
        if all(flagged) and not all(map(self._annotation, lines)):
            bare = [match[1] for match in flagged if match]
            lines = bare if any(map(self._annotation, bare)) else lines
        rows = [(line, self._annotation(line)) for line in lines]
        return [(line, xml) for line, xml in rows if xml or not line.startswith("#")]

    def _annotation(self, entry: str) -> str | None:
        """Return the XML file of an id, or of an image's name or path in place of the id."""
        entry = entry.strip('"')
        found = self.folders.find(self.annotations, f"{entry}.xml")
        if found is None and suffix(entry) in IMAGE_SUFFIXES + XML:
            found, _ = self.folders.locate([self.annotations], f"{os.path.splitext(entry)[0]}.xml")
        return found


@dataclass
class _UnlistedSplit:
    """The `Part` of some XML files in a dataset that has no split files."""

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
            reader.read(file, _image_id(file, base))
        collector.sort_classes()

        # LabelImg saves no file for an image that nobody has labelled yet, so these cannot be
        # taken for background.
        used = {record["file_name"] for record in collector.records}
        annotated = {name_key(stem(file)) for file in self.folders.walk(self.root, XML)}
        for folder in sorted({os.path.dirname(image) for image in used}):
            # A folder of images alone may serve other splits too.
            elsewhere = set() if self.folders.files(folder, XML) else annotated
            for image in self.folders.images(folder):
                if image not in used and name_key(stem(image)) not in elsewhere:
                    collector.report(image, "picture without annotation skipped", "no XML file")


def _has_objects(xml: str) -> bool:
    return _parse(xml).find("object") is not None


def _image_id(xml: str, folder: str) -> str:
    return xml[len(folder) :].lstrip(os.sep)[: -len(".xml")].replace(os.sep, "/")


@dataclass
class _Reader:
    """Reads XML files into a collector."""

    collector: Collector
    folders: Folders
    root: str
    _image_folders: dict[str, list[str]] = field(default_factory=dict)

    def read(self, file: str, image_id: str) -> None:
        root = _parse(file)
        objects = root.findall("object")  # Not iter: a person's <part>s are not objects.
        if root.tag == "annotations" and root.find("image") is not None:
            raise InputError(f"{file}: this is CVAT's own XML. Export as VOC, COCO or YOLO.")
        image, found = self._image(file, (root.findtext("filename") or "").strip())
        if root.tag != "annotation" and not objects:
            detail = f"not a VOC annotation; its root element is <{root.tag}>"
            if found:
                raise InputError(f"{file}: {detail}.")
            self.collector.report(file, "file skipped", detail)
            return
        if not objects and root.find(".//bndbox") is not None:
            raise InputError(f"{file}: its boxes are not in <object> elements under the root.")
        boxes = [self._box(file, f"object {n}", element) for n, element in enumerate(objects, 1)]
        stated = root.findtext("size/width"), root.findtext("size/height")
        size = self.collector.size(file, image, found, stated, boxes)
        self.collector.add(file, image_id, image, size, boxes)

    def _box(self, file: str, where: str, element: ElementTree.Element) -> Box:
        name, box = element.findtext("name") or "", element.find("bndbox")
        if not name.strip():
            raise InputError(f"{file}: {where} has no <name>.")
        if box is None:
            raise InputError(f"{file}: {where} has no <bndbox>.")
        texts = {tag: box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax")}
        for tag, text in texts.items():
            if number(text) is None:
                cause = "missing" if text is None else f"not a finite number: {text!r}"
                raise InputError(f"{file}: coordinate {tag} of {where} is {cause}.")
        x0, y0, x1, y1 = (number(text) or 0.0 for text in texts.values())
        # Pixels are counted from 1 and both ends are included, so the lower end moves by one.
        x0, x1 = (x0 - 1, x1) if x0 <= x1 else (x0, x1 - 1)
        y0, y1 = (y0 - 1, y1) if y0 <= y1 else (y0, y1 - 1)
        difficult = flag(element.findtext("difficult"), f"{file}: <difficult> of {where}")
        angle = element.findtext("attributes/attribute[name='rotation']/value")
        category = self.collector.category(name, file)
        return Box(where, category, (x0, y0, x1, y1), difficult, rotation=number(angle))

    def _image(self, file: str, stated: str) -> tuple[str, bool]:
        """Return the path of an XML file's image, and whether it exists.

        The XML file's own name comes before the `stated` <filename>, which renaming does not
        update.
        """
        stated, name = stated.replace("\\", "/").rpartition("/")[2], stem(file)
        if (folder := os.path.dirname(file)) not in self._image_folders:
            self._image_folders[folder] = self._search_folders(
                folder, name + (suffix(stated) or ".jpg")
            )
        for place in (places := self._image_folders[folder]):
            found = self.folders.with_stem(place, name, IMAGE_SUFFIXES)
            found = [path for path in found if suffix(path) == suffix(stated)] or found
            if len(found) > 1:
                raise InputError(f"{file}: cannot tell which it annotates: {' or '.join(found)}.")
            if found:
                return found[0], True
        # A <filename> that has an XML file of its own is a leftover from copying that file.
        orphan = not self.folders.with_stem(folder, stem(stated), XML)
        for other in (name, stated) if orphan else (name,):  # a.jpg.xml annotates a.jpg.
            if suffix(other) in IMAGE_SUFFIXES and (path := self.folders.locate(places, other)[0]):
                if other != name:
                    self.collector.report(file, "picture found by another name", path)
                return path, True
        if len(places) == 1 and os.path.basename(folder).lower() in LABEL_FOLDERS:
            return os.path.join(os.path.dirname(folder), "JPEGImages", f"{name}.jpg"), False
        return os.path.join(places[min(1, len(places) - 1)], f"{name}.jpg"), False

    def _search_folders(self, folder: str, first: str) -> list[str]:
        """Return the folders that may hold the images, such as `first`, of the XML in `folder`."""
        folders, (parent, name) = self.folders, os.path.split(folder)
        places = [folder, *folders.counterparts(folder, LABEL_FOLDERS, IMAGE_FOLDERS)]
        places += folders.named(folder, IMAGE_FOLDERS)
        if name.lower() in LABEL_FOLDERS and folders.images(parent):
            places.append(parent)
        if is_split_folder(name):  # Such as annotations/train, beside one folder of all images.
            places += folders.counterparts(parent, LABEL_FOLDERS, IMAGE_FOLDERS)
        if not any(map(folders.images, places)):
            places += folders.holding(self.root, first, folder[len(self.root) :])
        return places


def _parse(file: str) -> ElementTree.Element:
    """Return the root element, with tags in lower case and without their namespaces."""
    try:
        # ElementTree fetches no external entity, and expat limits the growth of internal ones.
        root = ElementTree.fromstring(read_text(file).lstrip())
    except (ElementTree.ParseError, UnicodeError) as error:
        raise InputError(f"{file}: malformed or truncated XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
