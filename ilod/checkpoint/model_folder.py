"""The folder that a training leaves: a stock Detectron2 model, and what it knows.

`model_final.pth` and `config.yaml` need nothing but Detectron2. `ilod.json` is written last, so
a folder that has it is complete.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config.components import component_keys, without_unused_keys
from ..config.keys import changed, differences, flatten, lookup
from ..config.yaml_files import read_yaml
from ..errors import InputError
from ..utils.class_names import class_key
from ..utils.files import write_json, write_text
from ..utils.paths import portable
from ..utils.text import read_bytes
from .version import FORMAT_VERSION

__all__ = ["ModelFolder", "history", "require_compatible"]

# Weights load cleanly under other values of these, and then mean something else.
_MEANING = (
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


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @classmethod
    def of(cls, weights: str) -> "ModelFolder | None":
        """The finished folder that these weights are the model of, if there is one."""
        folder = cls(Path(weights).parent)
        return folder if folder.finished and Path(weights) == folder.weights else None

    def holds(self, weights: str) -> bool:
        """Whether these weights are this folder's finished model, by whatever path."""
        own = self.of(weights)
        return own is not None and own.path.resolve() == self.path.resolve()

    @property
    def weights(self) -> Path:
        return self.path / "model_final.pth"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def manifest(self) -> Path:
        return self.path / "ilod.json"

    @property
    def prototypes(self) -> Path:
        """Optional: without it the model is as good, but forgets more when it next learns."""
        return self.path / "prototypes.safetensors"

    @property
    def split(self) -> Path:
        """The pictures that `ilod train` or `ilod add` trained and validated on."""
        return self.path / "split.json"

    @property
    def seen(self) -> Path:
        """The hashes of the images that any of its steps was trained on."""
        return self.path / "seen.json"

    @property
    def method_memory(self) -> Path:
        """Optional: the tensors that the method has left for the next step."""
        return self.path / "method.safetensors"

    @property
    def format_version(self) -> int:
        return self._read()["format_version"]

    @property
    def finished(self) -> bool:
        return self.manifest.is_file()

    @property
    def class_names(self) -> list[str]:
        return self._read()["class_names"]

    @property
    def steps(self) -> list[dict[str, Any]]:
        """How it came by its classes: "method" and "new_classes" of each step, and its settings."""
        return self._read()["steps"]

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(read_bytes(self.manifest))
            if content["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer ilod wrote it; upgrade ilod")
            return content | {key: list(content[key]) for key in ("class_names", "steps")}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{self.manifest} cannot be read: {error}") from error

    def describe(self, cfg: CfgNode, class_names: Sequence[str], steps: list[dict]) -> None:
        """Complete a folder that already holds its weights, and the images that it has seen.

        Args:
            cfg: the config to deploy the model with. Its MODEL.WEIGHTS is saved relative to the
                working directory if the folder is under that, or else to the folder's parent.
            class_names: in index order.
            steps: the model's history.
        """
        weights = Path(os.path.abspath(self.weights))
        if weights.is_relative_to(Path.cwd()):
            weights = weights.relative_to(Path.cwd())
        stock = changed(
            cfg,
            {
                "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
                "MODEL.ROI_HEADS.NUM_CLASSES": len(class_names),
                "MODEL.WEIGHTS": str(weights),
            },
        )
        write_text(self.config, portable(without_unused_keys(stock)).dump())
        content = {"format_version": FORMAT_VERSION, "class_names": class_names, "steps": steps}
        write_json(self.manifest, content)


def history(weights: str, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """The steps that led to some weights. A stranger's detector was simply given its classes."""
    if folder := ModelFolder.of(weights):
        return folder.steps
    return [{"method": "given", "new_classes": list(class_names)}] if class_names else []


def require_compatible(weights: str, cfg: CfgNode, class_names: Sequence[str] | None) -> None:
    """If `weights` are in a model folder, check that they are to be used as they were trained."""
    if (folder := ModelFolder.of(weights)) is None:
        return
    for index, (old, new) in enumerate(zip(folder.class_names, class_names or (), strict=False)):
        if class_key(old) != class_key(new):
            raise InputError(
                f"Class {index} of {weights} is {old!r}, but that of the training data is {new!r}. "
                "The data's classes must begin with the model's, in the model's order."
            )
    saved = read_yaml(folder.config)
    keys = [*_MEANING, *(key for key in component_keys(cfg) if lookup(saved, key) is not None)]
    before, now = (
        flatten({key: lookup(tree, key) for key in keys}) for tree in (saved, portable(cfg))
    )
    if changes := differences(before, now):
        raise InputError(f"{weights} was trained with other settings: {'; '.join(changes)}.")
