"""The folder that a training leaves: a stock Detectron2 model, its classes and its history.

`model_final.pth` and `config.yaml` need nothing but Detectron2 and the code of the model's own
parts. `ilod.json` is written last, so a folder that has it is complete.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config.components import component_keys, without_unused_keys
from ..config.keys import changed, differences, flatten, lookup
from ..config.yaml_files import read_yaml
from ..errors import InputError
from ..utils.class_names import class_key
from ..utils.files import write_text
from ..utils.paths import portable
from .manifest import MANIFEST, Manifest

__all__ = ["ModelFolder", "history", "num_base_classes", "require_compatible", "thresholds_of"]

# With other values for these keys, weights would load without an error but detect wrongly.
_MUST_MATCH = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.RESNETS.RES5_DILATION",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION",
)


@dataclass(unsafe_hash=True)
class ModelFolder:
    """The paths in a model folder, which need not exist yet, and what its manifest says.

    Attributes:
        path: the folder.
        weights: the stock Detectron2 checkpoint.
        config: the stock Detectron2 config.
        manifest: the class names, the history of steps and the thresholds.
        prototypes: optional. Without them the model is as good, but forgets more in its next step.
        split: the images that `ilod train` or `ilod add` trained and validated on.
        seen: the hashes of the images that any of the model's steps was trained on.
        method_memory: optional. The tensors that the method has left for the next step.
    """

    path: Path

    def __post_init__(self) -> None:
        self.weights = self.path / "model_final.pth"
        self.config = self.path / "config.yaml"
        self.manifest = self.path / MANIFEST
        self.prototypes = self.path / "prototypes.safetensors"
        self.split = self.path / "split.json"
        self.seen = self.path / "seen.json"
        self.method_memory = self.path / "method.safetensors"

    @classmethod
    def of(cls, weights: str) -> "ModelFolder | None":
        """Return the finished folder whose model is the file `weights`, or None."""
        folder = cls(Path(weights).parent)
        return folder if folder.finished and Path(weights) == folder.weights else None

    def holds(self, weights: str) -> bool:
        """Return whether the file `weights` is this folder's finished model, by whatever path."""
        own = self.of(weights)
        return own is not None and own.path.resolve() == self.path.resolve()

    @property
    def format_version(self) -> int:
        """The `FORMAT_VERSION` of the ilod that wrote the folder."""
        return self.read().format_version

    @property
    def finished(self) -> bool:
        """Whether the folder holds a complete model."""
        return self.manifest.is_file()

    @property
    def class_names(self) -> list[str]:
        """The model's classes, in index order."""
        return self.read().class_names

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The model's history: the "method", "new_classes" and settings of each step."""
        return self.read().steps

    def read(self) -> Manifest:
        """Read the manifest."""
        return Manifest.load(self.manifest)

    def save_thresholds(self, thresholds: Mapping[str, float]) -> None:
        """Replace the thresholds of a finished model."""
        manifest = self.read()
        ordered = {name: thresholds[name] for name in manifest.class_names if name in thresholds}
        replace(manifest, thresholds=ordered).save(self.manifest)

    def describe(
        self,
        cfg: CfgNode,
        class_names: Sequence[str],
        steps: list[dict],
        thresholds: dict[str, float] | None = None,
    ) -> None:
        """Complete a folder that already holds its weights, and the images that it has seen.

        Args:
            cfg: the config to deploy the model with. Its MODEL.WEIGHTS is saved relative to the
                working directory if the folder is under that, or else to the folder's parent.
            class_names: in index order.
            steps: the model's history.
            thresholds: by class name, if any are known yet.
        """
        weights = Path(os.path.abspath(self.weights))
        if weights.is_relative_to(Path.cwd()):
            weights = weights.relative_to(Path.cwd())
        stock = changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": len(class_names)})
        stock.MODEL.update(META_ARCHITECTURE="GeneralizedRCNN", WEIGHTS=str(weights))
        write_text(self.config, portable(without_unused_keys(stock)).dump())
        manifest = Manifest(class_names=[*class_names], steps=steps, thresholds=thresholds or {})
        manifest.save(self.manifest)


def history(weights: str, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the steps that led to some weights.

    Args:
        weights: a checkpoint. Outside a model folder, it has one step, whose method is "given".
        class_names: the classes for that step. Without any, as for a backbone, there is no step.
    """
    if folder := ModelFolder.of(weights):
        return folder.steps
    return [{"method": "given", "new_classes": list(class_names)}] if class_names else []


def num_base_classes(weights: str, class_names: Sequence[str]) -> int:
    """Count a model's "old" classes, which in every command are those of its first step."""
    return len(history(weights, class_names)[0]["new_classes"])


def thresholds_of(weights: str, class_names: Sequence[str]) -> dict[str, float]:
    """Return the thresholds that are stored with some weights. Only a model folder has any.

    Args:
        weights: a checkpoint.
        class_names: the keys to use, in index order. They may differ from the folder's names.
    """
    if (folder := ModelFolder.of(weights)) is None:
        return {}
    manifest = folder.read()
    pairs = zip(class_names, manifest.class_names, strict=False)
    return {name: manifest.thresholds[own] for name, own in pairs if own in manifest.thresholds}


def require_compatible(weights: str, cfg: CfgNode, class_names: Sequence[str] | None) -> None:
    """Check that the weights of a model folder will be used as they were trained.

    Args:
        weights: a checkpoint. One outside a model folder is not checked.
        cfg: the config that it will be used with.
        class_names: the training data's classes, which must begin with the model's, or None.

    Raises:
        InputError: naming the class or the settings that differ.
    """
    if (folder := ModelFolder.of(weights)) is None:
        return
    for index, (old, new) in enumerate(zip(folder.class_names, class_names or (), strict=False)):
        if class_key(old) != class_key(new):
            raise InputError(
                f"Class {index} of {weights} is {old!r}, but that of the training data is {new!r}. "
                "The data's classes must begin with the model's, in the model's order."
            )
    saved = read_yaml(folder.config)
    keys = [*_MUST_MATCH, *(key for key in component_keys(cfg) if lookup(saved, key) is not None)]
    before = flatten({key: lookup(saved, key) for key in keys})
    now = flatten({key: portable(lookup(cfg, key)) for key in keys})
    if changes := differences(before, now):
        raise InputError(f"{weights} was trained with other settings: {'; '.join(changes)}.")
