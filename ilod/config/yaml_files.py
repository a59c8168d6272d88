"""Parsing a Detectron2 config file that may not be trusted."""

import io
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..errors import InputError
from ..utils.limits import require_modest_yaml
from ..utils.text import read_bytes
from .keys import flatten, lookup
from .support import require_two_stage

__all__ = ["PYTHON_OBJECT", "SHIPPED", "read_yaml"]

SHIPPED = Path(__file__).parents[1] / "configs"
PYTHON_OBJECT = "python_object"  # A value that only code could build is {PYTHON_OBJECT: its tag}.
_SHIPPED_PREFIX = "ilod://"
_LAZY = "is a LazyConfig, which ilod cannot read. Use a YAML config with MODEL keys."


class _Loader(yaml.SafeLoader):
    """Also reads what `yaml.dump` and `print(cfg)` write, and never builds an object."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return {str(key): x for key, x in super().construct_mapping(node, deep).items()}

    def python(self, tag: str, node: Any) -> Any:
        if tag == "tuple":
            return self.construct_sequence(node, deep=True)
        if tag.endswith(".CfgNode") and isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True).get("dictitems", {})
        return {PYTHON_OBJECT: f"!!python/{tag}"}


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.python)
for _tag in "set", "timestamp", "binary":  # No key of Detectron2's holds one of these.
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, x: {PYTHON_OBJECT: x.tag})
# `print(cfg)` writes an empty string as nothing at all.
_Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else "")


class _PlainYaml(CfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> io.BytesIO:
        if _SHIPPED_PREFIX in filename:  # fvcore has put the naming file's folder before it.
            filename = str(SHIPPED / filename.partition(_SHIPPED_PREFIX)[2])
        require_modest_yaml(text := read_bytes(filename, "settings"), filename)
        tree = yaml.load(text, _Loader)
        if any("._target_" in f".{key}" for key in flatten(tree)):
            raise InputError(f"{filename} {_LAZY}")
        # Early, since another architecture's keys would hide the real cause.
        if architecture := lookup(tree, "MODEL.META_ARCHITECTURE"):
            require_two_stage(architecture, f"{filename}: ")
        return io.BytesIO(yaml.safe_dump(tree, sort_keys=False, encoding="utf-8"))


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a config file's tree, merged with its _BASE_ files. It never runs code."""
    if path.suffix == ".py":
        raise InputError(f"{path} {_LAZY}")
    try:
        return _PlainYaml.load_yaml_with_base(str(path), allow_unsafe=False)
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{path}: it nests too deeply, or is its own _BASE_.") from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(f"{path} is not a YAML file of config keys: {error}") from error
