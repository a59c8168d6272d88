"""Finding a trained model's config, weights and class names, from what a user names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import detectron2
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..config.keys import changed
from ..config.model_config import read_model_config
from ..errors import InputError
from ..utils.class_names import read_names
from .class_slots import name_slots
from .model_folder import ModelFolder
from .weights import count_classes, read_checkpoint

__all__ = ["ModelFiles", "find_model"]


@dataclass(frozen=True)
class ModelFiles:
    """A trained model, as `find_model` found it.

    Attributes:
        cfg: the model's own config, with MODEL.WEIGHTS and NUM_CLASSES filled in.
        class_names: a distinct name for each class slot.
        paths: the files that were read, which no output may replace.
    """

    cfg: CfgNode
    class_names: list[str]
    paths: list[Path]


def find_model(
    model: str | Path,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> ModelFiles:
    """Find a trained model's config, weights and class names.

    Args:
        model: a model folder, a stock checkpoint, or a model-zoo name.
        config: a checkpoint's config, as a file or a model-zoo name.
        class_names: a checkpoint's classes, as a list or a file.

    Returns:
        The config, a distinct name for each class slot, and the files that were read.
    """
    weights, config = _weights_and_config(str(model), None if config is None else str(config))
    cfg, state = read_model_config(config), read_checkpoint(weights)["model"]
    if (count := count_classes(state)) is None:
        raise InputError(f"{weights} does not hold a Faster R-CNN's weights.")

    paths, folder = [Path(weights), config], ModelFolder.of(weights)
    if isinstance(class_names, str | Path):
        names, origin = list(read_names(class_names).values()), str(class_names)
        paths.append(Path(class_names))
    elif class_names is not None:
        names, origin = list(class_names), "class_names"
    elif folder is not None:
        names, origin = folder.class_names, str(folder.manifest)
    else:
        names, origin = _registered_names(cfg, count, weights), str(config)
    names = name_slots(names, state, origin, weights)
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
    """Return the config file of a name such as COCO-Detection/faster_rcnn_R_50_FPN_3x, or None."""
    zoo = Path(detectron2.__file__).parent / "model_zoo" / "configs"
    path = zoo / (name if name.endswith((".yaml", ".py")) else f"{name}.yaml")
    return path if path.is_file() else None


def _zoo_address(name: str) -> str:
    from detectron2.model_zoo import get_checkpoint_url

    try:
        return get_checkpoint_url(name)
    except RuntimeError as error:
        raise InputError(f"{name}: the model zoo has no weights for this config.") from error


def _registered_names(cfg: CfgNode, count: int, weights: str) -> list[str]:
    """Return the classes of the dataset that the config trained on, if Detectron2 knows them."""
    for dataset in cfg.DATASETS.TRAIN:
        if len(names := MetadataCatalog.get(dataset).get("thing_classes", [])) == count:
            return list(names)
    raise InputError(
        f"{weights} holds no class names. Pass --class-names FILE, with its {count} names in "
        "order, one a line."
    )
