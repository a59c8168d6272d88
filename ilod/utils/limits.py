"""How large an input may be. Each limit is far above real use, and is checked before the work."""

import os

import yaml

from ..errors import InputError

__all__ = ["MAX_BYTES", "MAX_PIXELS", "require_modest_yaml", "require_size"]

MAX_PIXELS = 150_000_000
MAX_BYTES = {
    "settings": 2**20,  # A config or a data.yaml.
    "labels": 2**26,  # One image's labels, or a list of images or classes.
    "annotations": 2**32,  # A COCO file. LVIS's is 1 GB.
    "weights": 2**34,  # A checkpoint or a proposal file, unpacked.
}
_MAX_DEPTH = 32
_MAX_VALUES = 200_000


def require_size(path: str | os.PathLike[str], kind: str, size: int | None = None) -> None:
    """Refuse a file that is too large, or that is a device or a pipe.

    Args:
        path: the file.
        kind: a key of `MAX_BYTES`.
        size: the size to judge it by, such as its unpacked size; by default its size on disk.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file.")
    if (size := os.path.getsize(path) if size is None else size) > MAX_BYTES[kind]:
        limit = MAX_BYTES[kind] // 2**20
        raise InputError(f"{path} holds {size / 2**20:.1f} MB; the limit for {kind} is {limit} MB.")


def require_modest_yaml(text: bytes | str, path: str | os.PathLike[str]) -> None:
    """Refuse YAML that nests deeply or expands hugely. It may raise PyYAML's own errors too."""
    pending, count = [(yaml.compose(text, yaml.BaseLoader), 0)], 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            if depth >= _MAX_DEPTH or count > _MAX_VALUES:
                raise InputError(
                    f"{path} nests more than {_MAX_DEPTH} deep, or its aliases expand to more "
                    f"than {_MAX_VALUES} values."
                )
            for item in node.value:
                pending += [(x, depth + 1) for x in (item if isinstance(item, tuple) else [item])]
