"""Finding a trained model's config, weights and class names, from what a user names."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import detectron2
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from .config_files import default_config, merge
from .config_yaml import read_yaml
from .data import class_key
from .data.readers.text import read_lines
from .errors import InputError
from .model_folder import ModelFolder
from .modeling.support import require_supported
from .settings import changed, flatten
from .weights import classes_in

__all__ = ["ModelFiles", "find_model"]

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


@dataclass(frozen=True)
class ModelFiles:
    cfg: CfgNode  # As the model's own file has it, with MODEL.WEIGHTS and NUM_CLASSES filled in.
    class_names: list[str]
    paths: list[Path]  # Everything that was read, which nothing may write over.


def find_model(
    model: str | Path,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> ModelFiles:
    """`model` is a model folder, a stock checkpoint with its `config`, or a model-zoo name.

    `config` is a file or a model-zoo name, and `class_names` a list or a file with a name a line.
    """
    weights, config = _weights_and_config(str(model), None if config is None else str(config))
    cfg = _read_config(config)
    require_supported(cfg)
    count = classes_in(weights)
    if count is None:
        raise InputError(f"{weights} does not hold a Faster R-CNN's weights.")

    paths, folder = [Path(weights), config], ModelFolder.of(weights)
    if isinstance(class_names, str | Path):
        names, origin = _read_names(Path(class_names)), str(class_names)
        paths.append(Path(class_names))
    elif class_names is not None:
        names, origin = list(class_names), "class_names"
    elif folder is not None:
        names, origin = folder.class_names, str(folder.manifest)
    else:
        names, origin = _registered_names(cfg, count, weights), str(config)
    if len(names) != count:
        raise InputError(
            f"{origin} has {len(names)} class names, but {weights} has {count} classes."
        )
    if (repeated := Counter(map(class_key, names)).most_common(1)[0])[1] > 1:
        raise InputError(f"{origin} names the class {repeated[0]!r} more than once.")
    paths += [folder.manifest] if folder else []
    values = {"MODEL.WEIGHTS": weights, "MODEL.ROI_HEADS.NUM_CLASSES": count}
    return ModelFiles(changed(cfg, values), names, paths)


def _weights_and_config(model: str, config: str | None) -> tuple[str, Path]:
    path = Path(model).expanduser()
    if path.is_dir():
        if not ModelFolder(path).weights.is_file():
            steps = sorted(step.parent.name for step in path.glob("*/ilod.json"))
            hint = f" Name one of the model folders in it: {', '.join(steps)}." if steps else ""
            raise InputError(f"{path} holds no model_final.pth.{hint}")
        path = ModelFolder(path).weights
    elif not path.is_file() and "://" not in model:
        if (zoo_config := _in_zoo(model)) is None:
            raise InputError(f"{model}: no such model folder, checkpoint or model-zoo name.")
        return _zoo_address(model), _config_file(config) if config else zoo_config
    weights = model if "://" in model else str(path)
    if path.suffix in (".yaml", ".yml", ".py"):
        raise InputError(f"{path} is a config. Name the checkpoint, and pass this as --config.")
    if config is None and not ModelFolder(path.parent).config.is_file():
        raise InputError(f"{model} needs its Detectron2 config: pass --config FILE, or a zoo name.")
    return weights, _config_file(config) if config else ModelFolder(path.parent).config


def _config_file(config: str) -> Path:
    path = Path(config).expanduser()
    return path if path.exists() else _in_zoo(config) or path


def _in_zoo(name: str) -> Path | None:
    """The file of a name such as COCO-Detection/faster_rcnn_R_50_FPN_3x."""
    zoo = Path(detectron2.__file__).parent / "model_zoo" / "configs"
    path = zoo / (name if name.endswith((".yaml", ".py")) else f"{name}.yaml")
    return path if path.is_file() else None


def _zoo_address(name: str) -> str:
    from detectron2.model_zoo import get_checkpoint_url

    try:
        return get_checkpoint_url(name)
    except RuntimeError as error:
        raise InputError(f"{name}: the model zoo has no weights for this config.") from error


def _read_config(path: Path) -> CfgNode:
    cfg, values = default_config(), flatten(read_yaml(path))
    cfg.MODEL.DEVICE = "cuda"  # Detectron2's default, for a file that names none.
    known = flatten(cfg)
    for key in [key for key in values if key not in known or key.startswith("ILOD.")]:
        value, honoured = values.pop(key), _NEWER_KEYS.get(key)
        is_foreign = key.startswith("MODEL.") and key not in _NEWER_KEYS
        if is_foreign or honoured not in (None, value):
            raise InputError(f"{path}: ilod cannot honour {key}, which is {value}.")
        if key not in _NEWER_KEYS and not key.startswith(_TRAINING_SECTIONS):
            logger.warning("%s: leaving out %s, which stock Detectron2 does not know.", path, key)
    merge(cfg, values, str(path))
    return cfg


def _read_names(path: Path) -> list[str]:
    lines = [line.strip() for _, line in read_lines(path) if line.strip()]
    if path.suffix.lower() != ".json":
        return lines
    try:
        content: Any = json.loads("\n".join(lines))
        return list(map(str, content["class_names"] if isinstance(content, dict) else content))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a JSON list of class names.") from error


def _registered_names(cfg: CfgNode, count: int, weights: str) -> list[str]:
    """Those of the data set that the config trained on, if Detectron2 knows it."""
    for dataset in cfg.DATASETS.TRAIN:
        if len(names := MetadataCatalog.get(dataset).get("thing_classes", [])) == count:
            return list(names)
    raise InputError(
        f"{weights} holds no class names. Pass --class-names FILE, with its {count} names in "
        "order, one a line."
    )
