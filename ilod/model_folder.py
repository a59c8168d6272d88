"""The folder that a training leaves: a stock Detectron2 model, and what it knows.

`model_final.pth` and `config.yaml` need nothing but Detectron2. `ilod.json` is written last, so
a folder that has it is complete.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from .config_yaml import read_yaml
from .data import class_key
from .data.readers.text import read_bytes
from .data.seen import Seen
from .errors import InputError
from .files import write_json, write_text
from .formats import FORMAT_VERSION
from .paths import portable
from .settings import changed, differences, flatten, lookup

__all__ = ["ModelFolder", "history", "require_compatible", "seen_by"]

_SEEN = "seen.json"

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
    def seen(self) -> Seen:
        """The images that any of its steps was trained on."""
        if self._read()["format_version"] == 1:
            return self._seen_in_version_1()
        path = self.path / _SEEN
        try:
            seen = Seen(**json.loads(read_bytes(path))) if path.exists() else Seen()
            bytes.fromhex("".join(seen.hashes.values()))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error
        return seen

    def _seen_in_version_1(self) -> Seen:
        """It has the paths of its last step's images, and that of the model it started from."""
        try:
            files = json.loads(read_bytes(self.split))["train"] if self.split.is_file() else []
            seen = Seen.of(files)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.split} cannot be read: {error}") from error
        training = self.path / "training.yaml"
        start = Path(lookup(read_yaml(training), "MODEL.WEIGHTS", "") if training.is_file() else "")
        for weights in start, self.path.parent / start.parent.name / start.name:
            earlier = self.of(str(weights))
            if earlier and self.steps and earlier.steps == self.steps[:-1]:
                return seen | earlier.seen
        return seen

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

    def describe(
        self, cfg: CfgNode, class_names: Sequence[str], steps: list[dict], seen: Seen
    ) -> None:
        """Complete a folder that already holds its weights.

        Args:
            cfg: the config to deploy the model with. Its MODEL.WEIGHTS is saved relative to the
                working directory if the folder is under that, or else to the folder's parent.
            class_names: in index order.
            steps: the model's history.
            seen: the images that any of those steps was trained on.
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
        del stock["ILOD"]
        write_text(self.config, portable(stock).dump())
        write_json(self.path / _SEEN, asdict(seen))
        content = {"format_version": FORMAT_VERSION, "class_names": class_names, "steps": steps}
        write_json(self.manifest, content)


def history(weights: str, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """The steps that led to some weights. A stranger's detector was simply given its classes."""
    if folder := ModelFolder.of(weights):
        return folder.steps
    return [{"method": "given", "new_classes": list(class_names)}] if class_names else []


def seen_by(weights: str) -> Seen:
    """Return the images that some weights were trained on. Only a model folder knows any."""
    return folder.seen if (folder := ModelFolder.of(weights)) else Seen()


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
    before, now = (flatten({key: lookup(tree, key) for key in _MEANING}) for tree in (saved, cfg))
    if changes := differences(before, now):
        raise InputError(f"{weights} was trained with other settings: {'; '.join(changes)}.")
