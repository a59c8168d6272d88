"""Reading the config that a trained model comes with, which may be from any project or version."""

import logging
import re
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError
from .components import registries_in_use
from .keys import flatten, lookup
from .loading import default_config, merge
from .support import require_supported
from .yaml_files import PYTHON_OBJECT, read_yaml

__all__ = ["read_model_config"]

logger = logging.getLogger(__name__)

# Keys of Detectron2's main that 0.6 lacks. A value is the only one that we honour; None, any.
_NEWER_KEYS = {
    "FLOAT32_PRECISION": None,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": None,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": None,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
}
_TRAINING_SECTIONS = "SOLVER.", "DATALOADER.", "ILOD."
# What these hold has no bearing on a model's detections, and a training of ours replaces it.
_REPLACED = re.compile(
    r"(SOLVER|DATALOADER|GLOBAL|INPUT\.CROP|TEST\.(AUG|PRECISE_BN))\..*|DATASETS\.(TRAIN|TEST)"
    r"|INPUT\.M.._SIZE_TRAIN.*|TEST\.(EVAL_PERIOD|EXPECTED_RESULTS)|OUTPUT_DIR|VIS_PERIOD"
    r"|CUDNN_BENCHMARK|MODEL\.(WEIGHTS|DEVICE|ROI_HEADS\.NUM_CLASSES)"
    r"|MODEL\.(RETINANET|SEM_SEG_HEAD|PANOPTIC_FPN)\..*"
)


def read_model_config(path: Path) -> CfgNode:
    """Read a model's config. A key that nothing uses is left out, whatever it holds.

    Returns:
        ilod's defaults, with the file's values for Detectron2's keys.

    Raises:
        InputError: for a setting that would change the detections and cannot be honoured.
    """
    cfg, values = default_config(), flatten(read_yaml(path))
    cfg.MODEL.DEVICE = "cuda"  # Detectron2's default, for a file that names none.
    known, foreign = flatten(cfg), {}
    for key, value in list(values.items()):
        if (name := key.removesuffix(f".{PYTHON_OBJECT}")) in known and key[:5] != "ILOD.":
            values[name] = _like(known[name], values.pop(key)) if name == key else {values.pop(key)}
        elif (honoured := _NEWER_KEYS.get(key)) not in (None, values.pop(key)):
            raise InputError(f"{path}: ilod cannot honour {key}, which is not {honoured}.")
        elif key not in _NEWER_KEYS and not key.startswith(_TRAINING_SECTIONS):
            foreign[name] = value
    for key in filter(_REPLACED.fullmatch, list(values)):
        try:
            merge(cfg, {key: values.pop(key)}, str(path))
        except InputError as error:
            logger.warning("%s It is left out, since it does not affect detections.", error)
    merge(cfg, values, str(path))
    require_supported(cfg)
    _require_three_channels(cfg, path)
    if _has_users_parts(cfg, path):  # Their code may read keys of its own.
        cfg.set_new_allowed(True)
        for key, value in foreign.items():
            for part in reversed(key.split(".")):
                value = {part: value}
            cfg.merge_from_other_cfg(CfgNode(value))
        cfg.set_new_allowed(False)
    elif foreign:
        names = ", ".join(list(foreign)[:5]) + (" and others" if len(foreign) > 5 else "")
        logger.warning("%s: leaving out %s, which stock Detectron2 does not know.", path, names)
    return cfg


def _like(default: Any, value: Any) -> Any:
    """Assigning to a config checks no type, so 800, 800.0 and (800,) all occur for one meaning."""
    if isinstance(default, list):
        return [value] if isinstance(value, int | float) else value
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(default, int) and isinstance(value, int | float) and value % 1 == 0:
        return type(default)(value)
    return value


def _require_three_channels(cfg: CfgNode, path: Path) -> None:
    if (channels := len(cfg.MODEL.PIXEL_MEAN)) != 3:
        raise InputError(
            f"{path}: MODEL.PIXEL_MEAN has {channels} values, so the model takes images of "
            f"{channels} channels. ilod reads every image as 3."
        )


def _has_users_parts(cfg: CfgNode, path: Path) -> bool:
    """Whether the model has a part from outside Detectron2. One that is unknown is refused."""
    packages = set()
    for key, registry in registries_in_use(cfg).items():
        if (name := lookup(cfg, key)) not in registry:
            raise InputError(
                f"{path}: {key} is {name!r}, which nothing has registered. Name the code that "
                "does on the command line, as ILOD.IMPORTS FILE.py."
            )
        packages.add(registry.get(name).__module__.partition(".")[0])
    return not packages <= {"detectron2", "ilod"}
