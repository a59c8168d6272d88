"""Checkpoints that load strictly, are written whole or not at all, and hold a stock detector."""

import io
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from ..checkpoint.weights import count_classes, load_strictly, read_checkpoint
from ..errors import InputError
from ..utils.files import write_bytes, write_text

__all__ = ["Checkpointer", "detector_state", "save_checkpoint"]

_METHOD = "method."
_PERIODIC = re.compile(r"model_\d{7}\.pth")


def detector_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the weights of the stock `GeneralizedRCNN` that `model` is, on the CPU."""
    state = model.state_dict()
    return {key: x.cpu().contiguous() for key, x in state.items() if not key.startswith(_METHOD)}


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Write a checkpoint whole or not at all. One whose "model" has diverged is refused."""
    if not all(x.isfinite().all() for x in content["model"].values()):
        raise FloatingPointError(f"Training diverged: {path} would hold weights that are NaN.")
    serialized = io.BytesIO()  # Writing by itself, PyTorch would not say that a disk is full.
    torch.save(content, serialized)
    write_bytes(path, serialized.getbuffer())


class Checkpointer(DetectionCheckpointer):
    """Saves and loads a training's state, strictly and atomically.

    A method's own state is kept under "method", so that stock Detectron2 loads "model" whole. Of
    the periodic checkpoints that this run has written, before a resume too, the last `KEEP` stay.
    The arguments are those of `DetectionCheckpointer`.
    """

    KEEP = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.written: list[str] = []

    def save(self, name: str, **kwargs: Any) -> None:
        """Write `name`.pth, with `kwargs` beside the state, and make it the last checkpoint."""
        if not (self.save_dir and self.save_to_disk):
            return
        path = Path(self.save_dir, f"{name}.pth")
        if _PERIODIC.fullmatch(path.name) and path.name not in self.written:
            self.written.append(path.name)
        content = {key: item.state_dict() for key, item in self.checkpointables.items()}
        content |= {"model": detector_state(self.model), "method": self._method_state()}
        self.logger.info("Saving checkpoint to %s", path)
        save_checkpoint(path, content | {"written": self.written} | kwargs)
        self.tag_last_checkpoint(path.name)
        self.prune(self.KEEP)

    def prune(self, keep: int) -> None:
        """Delete the periodic checkpoints that this run wrote, except for the last `keep`."""
        while self.save_to_disk and len(self.written) > keep:
            Path(self.save_dir, self.written.pop(0)).unlink(missing_ok=True)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        """Record which checkpoint a resume starts from."""
        write_text(Path(self.save_dir, "last_checkpoint"), last_filename_basename)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load a checkpoint, which must fit the model exactly.

        Args:
            path: the file. If it is empty, nothing is loaded.
            checkpointables: the names of the other states to restore. None restores them all.

        Returns:
            The rest of the file's content.
        """
        if not path:
            return {}
        content = read_checkpoint(str(path))
        state, method = content.pop("model"), self._method_state()
        if count_classes(state) is None:
            raise InputError(f"{path} does not hold a detector's weights.")
        if checkpointables is None:  # A resume.
            method = content.pop("method", {})
            self.written = list(filter(_PERIODIC.fullmatch, content.pop("written", ())))
        load_strictly(self.model, state | method, str(path))
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in content:
                self.checkpointables[key].load_state_dict(content.pop(key))
        return content

    def _method_state(self) -> dict[str, Any]:
        state = self.model.state_dict()
        return {key: x.cpu() for key, x in state.items() if key.startswith(_METHOD)}
