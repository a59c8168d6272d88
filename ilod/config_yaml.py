"""Parsing a Detectron2 config file that a stranger may have written."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from .data.readers.text import read_bytes
from .errors import InputError
from .limits import require_modest_yaml
from .modeling.support import require_two_stage
from .settings import flatten

__all__ = ["SHIPPED", "read_yaml"]

SHIPPED = Path(__file__).parent / "configs"
_SHIPPED_PREFIX = "ilod://"


class _PlainYaml(CfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> io.BytesIO:
        if _SHIPPED_PREFIX in filename:  # By now it follows the folder of the file that names it.
            filename = str(SHIPPED / filename.partition(_SHIPPED_PREFIX)[2])
        # Older Detectron2 tagged the tuples that it dumped. As lists they mean the same.
        text = read_bytes(filename, "settings").replace(b"!!python/tuple", b"")
        require_modest_yaml(text, filename)
        # Early, since RetinaNet's config has Python code in it, which would hide the real cause.
        for architecture in re.findall(rb"(?m)^ +META_ARCHITECTURE:\W*(\w+)", text):
            require_two_stage(architecture.decode(), f"{filename}: ")
        return io.BytesIO(text)


def read_yaml(path: Path) -> dict[str, Any]:
    """A config file's tree, with its _BASE_ files. Unlike Detectron2's reader it runs no code."""
    if path.suffix == ".py":
        raise InputError(f"{path} is a LazyConfig, which ilod cannot read. Use a YAML config.")
    with _reading(path):
        tree = _PlainYaml.load_yaml_with_base(str(path), allow_unsafe=False)
        flatten(tree)
    return tree


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{path}: it nests too deeply, or is its own _BASE_.") from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(f"{path} is not a YAML file of config keys: {error}") from error
