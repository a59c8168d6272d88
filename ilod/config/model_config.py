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

# Keys of Detectron2's main that 0.6 lacks, each with the one value that ilod supports, or with None
# if any value will do.
_NEWER_KEYS = {
    "FLOAT32_PRECISION": None,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": None,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": None,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
}
_TRAINING_SECTIONS = "SOLVER.", "DATALOADER.", "ILOD."
# These keys do not affect a model's detections, and ilod sets its own values when it trains.
_NOT_FOR_INFERENCE = re.compile(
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
    cfg, written = default_config(), flatten(read_yaml(path))
    cfg.MODEL.DEVICE = "cuda"  # Detectron2's default, for a file that names none.
    known, values, foreign = flatten(cfg), {}, {}
    for key, value in written.items():
        name = key.removesuffix(f".{PYTHON_OBJECT}")
        if name in known and not name.startswith("ILOD."):
            # No key takes a set, so `merge` refuses a Python object, and names its tag.
            values[name] = _coerce(value, known[name]) if name == key else {value}
        elif (honoured := _NEWER_KEYS.get(key)) not in (None, value):
            raise InputError(f"{path}: ilod cannot honour {key}, which is not {honoured}.")
        elif key not in _NEWER_KEYS and not key.startswith(_TRAINING_SECTIONS):
            foreign[name] = value
    for key in filter(_NOT_FOR_INFERENCE.fullmatch, list(values)):
        try:
            merge(cfg, {key: values.pop(key)}, str(path))
        except InputError as error:
            logger.warning("%s It is left out, since it does not affect detections.", error)
    merge(cfg, values, str(path))
    require_supported(cfg)
    if (channels := len(cfg.MODEL.PIXEL_MEAN)) != 3:
        raise InputError(
            f"{path}: MODEL.PIXEL_MEAN has {channels} values, so the model takes images of "
            f"{channels} channels. ilod reads every image as 3."
        )
    if _has_custom_modules(cfg, path):  # Their code may read keys of its own.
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


def _coerce(value: Any, default: Any) -> Any:
    """Give a value its default's type. Configs saved from code have 800, 800.0 or (800,) alike."""
    if isinstance(default, list):
        return [value] if isinstance(value, int | float) else value
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(default, int) and isinstance(value, int | float) and value % 1 == 0:
        return type(default)(value)
    return value


def _has_custom_modules(cfg: CfgNode, path: Path) -> bool:
    """Return whether the model has a module from other code. An unregistered one is refused."""
    packages = set()
    for key, registry in registries_in_use(cfg).items():
        if (name := lookup(cfg, key)) not in registry:
            raise InputError(
                f"{path}: {key} is {name!r}, which nothing has registered. Name the code that "
                "does on the command line, as ILOD.IMPORTS FILE.py."
            )
        packages.add(registry.get(name).__module__.partition(".")[0])
    return not packages <= {"detectron2", "ilod"}
