"""Reading a run's config from a YAML file and KEY VALUE pairs."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..errors import InputError
from ..utils.devices import default_device
from .defaults import add_ilod_keys
from .honoured import require_honoured
from .keys import flatten, lookup
from .yaml_files import SHIPPED, read_yaml

__all__ = [
    "SHIPPED",
    "default_config",
    "import_user_code",
    "load_config",
    "make_iterations_exact",
    "merge",
    "override",
]


def default_config() -> CfgNode:
    """Return Detectron2's and ilod's defaults, with seed 0 and the best device at hand."""
    cfg = get_cfg()
    add_ilod_keys(cfg)
    cfg.SEED = 0
    cfg.MODEL.DEVICE = default_device()
    return cfg


def load_config(file: str | Path, pairs: Sequence[Any] = ()) -> CfgNode:
    """Read the config of a run.

    Args:
        file: a YAML file, or the name of a shipped one, such as "configs/voc/15+5.yaml".
        pairs: keys and values in turn, as on a command line, which override the file.

    Returns:
        The config. The code that its ILOD.IMPORTS names has been imported.

    Raises:
        InputError: for an unknown key, a value of the wrong type, or a pair that has no effect.
    """
    path = Path(file)
    if not path.is_file() and (SHIPPED.parent / path).is_file():
        path = SHIPPED.parent / path
    tree, given = read_yaml(path), set(_as_dict(pairs))
    import_user_code(["ILOD.IMPORTS", lookup(tree, "ILOD.IMPORTS", []), *pairs])

    cfg = default_config()
    name = f"{path.absolute().parent.name}/{path.stem}"
    cfg.OUTPUT_DIR = f"output/{name}/seed{{seed}}/{{method}}"
    merge(cfg, flatten(tree), str(path))
    override(cfg, pairs, "run")
    _extend_to_increments(cfg, given)
    return cfg


def _extend_to_increments(cfg: CfgNode, given: set[str]) -> None:
    """Apply the SOLVER keys of the command line to the later steps that are about to run."""
    increment = cfg.ILOD.INCREMENT
    for key in "BASE_LR", "MAX_ITER":
        if f"SOLVER.{key}" in given and f"ILOD.INCREMENT.{key}" not in given:
            if cfg.ILOD.STEP > 0:
                increment[key] = cfg.SOLVER[key]
                given = given | {f"ILOD.INCREMENT.{key}"}
            elif key == "MAX_ITER":
                increment[key] = min(increment[key], cfg.SOLVER[key])
    make_iterations_exact(cfg, given)


def make_iterations_exact(cfg: CfgNode, given: Collection[str]) -> None:
    """Turn off the schedule by epochs wherever the user has set MAX_ITER but not EPOCHS.

    Args:
        cfg: the config to change.
        given: the keys that were set on the command line.
    """
    for solver, section in ("SOLVER", "SOLVER"), ("ILOD.INCREMENT", "INCREMENT"):
        if f"{solver}.MAX_ITER" in given and f"ILOD.{section}.EPOCHS" not in given:
            cfg.ILOD[section].EPOCHS = 0.0


def override(cfg: CfgNode, pairs: Sequence[Any], command: str | None = None) -> None:
    """Apply KEY VALUE pairs from a command line.

    Args:
        cfg: the config to change.
        pairs: keys and values in turn.
        command: if given, a key that this command would not honour is refused.
    """
    merge(cfg, _as_dict(pairs), "The command line")
    if command:
        require_honoured(command, pairs[::2], cfg)


def _as_dict(pairs: Sequence[Any]) -> dict[str, Any]:
    if flags := [key for key in pairs[::2] if key.startswith("-")]:
        raise InputError(f"Put the option {flags[0]} before the KEY VALUE pairs.")
    if len(pairs) % 2:
        raise InputError(f"Config keys come as KEY VALUE pairs, but {pairs[-1]} has no partner.")
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


def merge(cfg: CfgNode, values: dict[str, Any], source: str) -> None:
    """Set keys as yacs does, but accept 1 for 1.0, and raise an `InputError` for a mistake.

    Args:
        cfg: the config to change.
        values: by dotted key. Text is parsed, unless the key takes a string.
        source: where the values are from, for the error.
    """
    defaults = flatten(cfg)
    for key, written in values.items():
        if key not in defaults:
            hint = "".join(f" Did you mean {x}?" for x in get_close_matches(key, defaults, 1, 0.8))
            raise InputError(f"{source}: there is no config key {key}.{hint}")
        parent, _, leaf = key.rpartition(".")
        default = lookup(cfg, key)
        value = _parse_value(written, default)
        if isinstance(default, float) and isinstance(value, int):
            value = float(value)
        elif isinstance(default, tuple | list) and isinstance(value, tuple | list):
            value = type(default)(value)
        if default is not None and value is not None and type(value) is not type(default):
            raise InputError(f"{source}: {key} is {written!r}, but takes values like {default!r}.")
        (lookup(cfg, parent) if parent else cfg)[leaf] = value


def _parse_value(value: Any, default: Any) -> Any:
    """Parse the text of a value. For a list, `a,b`, `[a, b]` and `("a", "b")` are alike."""
    if isinstance(default, str) or value is None:
        return value
    try:
        value = ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        if isinstance(default, list | tuple):
            return [item.strip() for item in value.strip("[]()").split(",") if item.strip()]
        value = {"true": True, "false": False}.get(value.lower(), value)
    is_lone = isinstance(default, list | tuple) and not isinstance(value, list | tuple)
    return [value] if is_lone else value


def import_user_code(pairs: Sequence[Any]) -> None:
    """Import what ILOD.IMPORTS names among KEY VALUE pairs. Call it first, as it may add keys."""
    for source in _parse_value(_as_dict(pairs).get("ILOD.IMPORTS", []), []):
        _import(source)


def _import(source: str) -> None:
    if not source.endswith(".py"):
        if importlib.util.find_spec(source.partition(".")[0]) is None:
            raise InputError(f"ILOD.IMPORTS: there is no module {source}. Files end in .py.")
        importlib.import_module(source)
        return
    path = Path(source).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"ilod_import_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"ILOD.IMPORTS: there is no file {path}.")
    if getattr(sys.modules.get(spec.name), "__file__", None) != str(path):
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
