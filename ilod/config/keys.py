"""Reading, changing and comparing config trees by dotted keys."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

__all__ = ["changed", "differences", "flatten", "lookup", "matches"]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a tree's leaves by dotted key, as JSON would give them back: tuples become lists."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.loads(json.dumps(value))
    return flat


def lookup(tree: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """Return the value of a dotted key, such as "SOLVER.BASE_LR", or `default` if it is absent."""
    *parents, leaf = key.split(".")
    for parent in parents:
        tree = tree.get(parent, {})
    return tree.get(leaf, default)


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Return whether a dotted key matches any of some shell patterns, such as "INPUT.*_TEST"."""
    return any(fnmatchcase(key, x) if "*" in x else key == x for x in patterns)


def changed(cfg: Any, values: Mapping[str, Any]) -> Any:
    """Return a copy of a config in which some dotted keys have other values."""
    cfg = cfg.clone()
    for key, value in values.items():
        parent, _, leaf = key.rpartition(".")
        (lookup(cfg, parent) if parent else cfg)[leaf] = value
    return cfg


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each key that two flat dicts both have, with different values."""
    return [
        f"{key} was {before[key]}, and is now {value}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]
