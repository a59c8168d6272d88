"""The config keys that registered backbones, heads and methods bring with them.

A backbone or head declares its keys in an `add_config(cfg)` attribute, usually a class method. They
are saved with a model that has that part, and with no other, which stock Detectron2 can then read.
"""

from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    ROI_BOX_HEAD_REGISTRY,
    ROI_KEYPOINT_HEAD_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    RPN_HEAD_REGISTRY,
)

from .keys import flatten, lookup

__all__ = [
    "METHODS",
    "add_component_config",
    "component_keys",
    "registries_in_use",
    "without_unused_keys",
]

METHODS: dict[str, Any] = {}  # The classes of the registered methods, by name.

_REGISTRIES = {
    "MODEL.BACKBONE.NAME": BACKBONE_REGISTRY,
    "MODEL.RPN.HEAD_NAME": RPN_HEAD_REGISTRY,
    "MODEL.ROI_BOX_HEAD.NAME": ROI_BOX_HEAD_REGISTRY,
    "MODEL.ROI_MASK_HEAD.NAME": ROI_MASK_HEAD_REGISTRY,
    "MODEL.ROI_KEYPOINT_HEAD.NAME": ROI_KEYPOINT_HEAD_REGISTRY,
}


def add_component_config(cfg: CfgNode) -> None:
    """Add the keys of every registered backbone, head and method to `cfg`."""
    for part in *_all_parts(), *METHODS.values():
        if hasattr(part, "add_config"):
            part.add_config(cfg)


def registries_in_use(cfg: CfgNode) -> dict[str, Any]:
    """Return the registry of each part that the model of `cfg` has, by the key that names it."""
    absent = {
        "MODEL.ROI_BOX_HEAD.NAME": cfg.MODEL.ROI_HEADS.NAME == "Res5ROIHeads",
        "MODEL.ROI_MASK_HEAD.NAME": not cfg.MODEL.MASK_ON,
        "MODEL.ROI_KEYPOINT_HEAD.NAME": not cfg.MODEL.KEYPOINT_ON,
    }
    return {key: registry for key, registry in _REGISTRIES.items() if not absent.get(key)}


def component_keys(cfg: CfgNode) -> list[str]:
    """Return the dotted keys that the backbone and heads of this model have declared."""
    named = ((lookup(cfg, key), registry) for key, registry in registries_in_use(cfg).items())
    return _keys_of([registry.get(name) for name, registry in named if name in registry])


def without_unused_keys(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` without the ILOD keys, and those of parts that its model lacks."""
    unused = {"ILOD", *_keys_of(_all_parts())} - set(component_keys(cfg))

    def kept(node: CfgNode, prefix: str) -> CfgNode:
        items = ((key, value) for key, value in node.items() if prefix + key not in unused)
        own = {k: kept(x, f"{prefix}{k}.") if isinstance(x, CfgNode) else x for k, x in items}
        return CfgNode({key: value for key, value in own.items() if value != {}})

    return kept(cfg, "")


def _all_parts() -> list[Any]:
    return [part for registry in _REGISTRIES.values() for _, part in registry]


def _keys_of(parts: list[Any]) -> list[str]:
    stock, extended = flatten(get_cfg()), get_cfg()
    for part in parts:
        if hasattr(part, "add_config"):
            part.add_config(extended)
    return [key for key in flatten(extended) if key not in stock]
