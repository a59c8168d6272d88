"""Reading a list of class names as people write them. It loads neither PyTorch nor Detectron2."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from ..errors import InputError
from .text import read_lines, read_tree

__all__ = ["class_key", "names_in", "read_names"]

_KEYS = "names", "class_names", "thing_classes", "classes", "categories", "labels"
_STRUCTURED = re.compile(rf"[\[{{]|- |({'|'.join(_KEYS)}):")
_HEADER = re.compile(r"(?i)(\W*(class|label|category)?[ _]?(id|index|name)|\W*(class|label)){2}\W*")
_NUMBER = r""""?(?P<number>\d+)(\.0(?=[,;\t]))?"?"""
_NUMBERED = (
    re.compile(rf"{_NUMBER}(?P<mark>\s*[.)](?!\d)|\s*[:,;=\t]| -(?= )| ) *(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)(?P<mark>\s*[:,;=\t]| ) *{_NUMBER},?"),
)
_COLOUR = re.compile(r":(\d+,\d+,\d+)?:[^:]*:[^:]*$")  # What follows a name in a labelmap.txt.


def class_key(name: str) -> str:
    """Return a key that is equal for names that differ only by case, padding or Unicode form."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def read_names(path: str | Path) -> dict[int, str]:
    """Read class names from a text, JSON or YAML file.

    A text has a name a line, or one line of names between commas. Numbers, quotes and comments
    are not part of the names. For the other forms, see `names_in`.

    Returns:
        The names by their number, in its order.
    """
    rows = read_lines(path)
    lines = [line for _, line in rows if line.strip(",;") and not line.startswith("# ")]
    is_tree = Path(path).suffix.lower() in (".json", ".yaml", ".yml")
    if is_tree or (lines and _STRUCTURED.match(lines[0])):
        return names_in(read_tree(path), path)
    if len(lines) > 1 and re.search("[,;\t]", lines[0]) and _HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    if numbered := _numbered(lines):
        names = names_in(numbered, path)  # Lines that are counted from 1 are still classes from 0.
        return names if 0 in names else dict(enumerate(names.values()))
    if sum(bool(re.match(rf"{_NUMBER}\s*[,;\t]", line)) for line in lines) > 1:
        raise InputError(f"{path}: in a table, every row must be a class's number and its name.")
    if len(lines) == 1 and not _COLOUR.search(lines[0]):
        lines = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,;\t]+)""", lines[0])
    if any(re.search(r"\{$|=\s*[\[({]", line) for line in lines):
        raise InputError(f"{path} looks like code. Write the class names alone, one a line.")
    return names_in([_unquoted(_COLOUR.sub("", line)) for line in lines], path)


def names_in(tree: Any, path: str | Path) -> dict[int, str]:
    """Find the class names in parsed JSON or YAML.

    Args:
        tree: a list of names or of COCO's categories, or a mapping between numbers and names;
            either by itself or under a key such as "names". Every leaf is a string.
        path: its file, for the error.

    Returns:
        The names by their number, in its order.
    """
    if isinstance(tree, dict):
        tree = next((tree[key] for key in _KEYS if isinstance(tree.get(key), list | dict)), tree)
    pairs: list[Any] = list(tree.items()) if isinstance(tree, dict) else []
    if isinstance(tree, list):
        entries = (x if isinstance(x, dict) else {"name": x} for x in tree)
        pairs = [(x.get("id", index), x.get("name")) for index, x in enumerate(entries)]
    for found in pairs, [pair[::-1] for pair in pairs]:
        if found and all(str(n).isdecimal() and isinstance(name, str) for n, name in found):
            names = dict(sorted((int(n), name) for n, name in found))
            if len(names) == len(found):
                return names
    raise InputError(f"{path}: `names` must list the classes, or map numbers to them.")


def _numbered(lines: list[str]) -> dict[str, str] | None:
    """Return the names by number, or None if the numbers are part of them, as in "1 euro"."""
    for pattern in _NUMBERED:
        rows = [row for line in lines if (row := pattern.fullmatch(line))]
        names = {row["number"]: _unquoted(row["name"]) for row in rows}
        if rows and len(names) == len(lines):
            is_marked = all(row["mark"].strip(" ") for row in rows)
            is_count = min(map(int, names)) < min(len(names), 2)
            if is_marked or (is_count and len(set(names.values())) == len(names)):
                return names
    return None


def _unquoted(text: str) -> str:
    text = text.strip().rstrip(",;\t ")
    return text[1:-1] if len(text) > 2 and text[0] + text[-1] in ('""', "''", "“”") else text
