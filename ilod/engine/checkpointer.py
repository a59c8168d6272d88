"""Checkpoints that load strictly, are written whole or not at all, and hold a stock detector."""

from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from ..errors import InputError
from ..files import replacing, write_text
from ..weights import count_classes, load_strictly, read_checkpoint

__all__ = ["Checkpointer", "detector_state", "save_checkpoint"]

_METHOD = "method."


def detector_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights of the stock `GeneralizedRCNN` that `model` is, on the CPU."""
    state = model.state_dict()
    return {key: x.cpu().contiguous() for key, x in state.items() if not key.startswith(_METHOD)}


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    if not all(x.isfinite().all() for x in content["model"].values()):
        raise FloatingPointError(f"Training diverged: {path} would hold weights that are NaN.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(content, file)


class Checkpointer(DetectionCheckpointer):
    """A method's own state is kept under "method", so that stock Detectron2 loads "model" whole."""

    def save(self, name: str, **kwargs: Any) -> None:
        if self.save_dir and self.save_to_disk:
            content = {key: item.state_dict() for key, item in self.checkpointables.items()}
            content |= {"model": detector_state(self.model), "method": self._method_state()}
            path = Path(self.save_dir, f"{name}.pth")
            self.logger.info("Saving checkpoint to %s", path)
            save_checkpoint(path, content | kwargs)
            self.tag_last_checkpoint(path.name)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        write_text(Path(self.save_dir, "last_checkpoint"), last_filename_basename)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        if not path:
            return {}
        content = read_checkpoint(str(path))
        state = content.pop("model")
        if count_classes(state) is None:
            raise InputError(f"{path} does not hold a detector's weights.")
        resuming = checkpointables is None
        method = content.pop("method", {}) if resuming else self._method_state()
        load_strictly(self.model, state | method, str(path))
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in content:
                self.checkpointables[key].load_state_dict(content.pop(key))
        return content

    def _method_state(self) -> dict[str, Any]:
        return {key: x for key, x in self.model.state_dict().items() if key.startswith(_METHOD)}
