"""A cache on disk of a frozen trunk's feature maps, so that the trunk sees each image once.

Features are stored as 8-bit integers with a scale for each cell of each map. A value is therefore
off by at most 1/254 of the largest magnitude in its cell, before it is rounded to bf16. What has
just been computed is rounded in the same way, so no result depends on what the cache held.
"""

import contextlib
import hashlib
import os
import re
import threading
import time
import uuid
from pathlib import Path

import torch
from detectron2.config import CfgNode
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

__all__ = ["FeatureCache"]

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(features|unfinished)")
_SURVEYS = 100  # The folder is measured again each time that this share of the budget is written.
_UNIT = 127
_WRITING = threading.Lock()  # Guards the count of the room that is left.


class FeatureCache:
    """Feature maps by the content of their image and of the trunk that made them.

    Several processes may share a folder. An entry appears whole or not at all, and one that cannot
    be read or written is simply computed. When the budget is spent, the entries that were used
    longest ago make room, but never those that have been used since this object was made.

    Args:
        folder: where the entries are. Only files with the names of entries are ever deleted.
        budget: how many bytes they may take together.
    """

    def __init__(self, folder: Path, budget: float) -> None:
        self.folder, self.budget, self._since = folder, budget, time.time() - 1
        self._room = 0.0  # The bytes that may be written before the folder is measured again.
        self._is_full = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "FeatureCache | None":
        """Return the cache that ILOD.FEATURE_CACHE describes, or None if its budget is 0."""
        settings = cfg.ILOD.FEATURE_CACHE
        usual = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "ilod", "features")
        folder = Path(settings.DIR or usual).expanduser()
        return cls(folder, settings.GB * 2**30) if settings.GB > 0 else None

    @staticmethod
    def key(trunk: str, image: Tensor) -> str:
        """Return the name of an image's entry.

        Args:
            trunk: a digest of all that decides the features besides the image.
            image: the (3, H, W) input, at the size at which the trunk sees it.
        """
        pixels = image.movedim(0, -1).contiguous().numpy()
        digest = hashlib.sha256(f"{trunk} {pixels.shape} {pixels.dtype}".encode())
        digest.update(pixels.data)
        return f"{digest.hexdigest()[:32]}.features"

    def load(self, key: str) -> dict[str, Tensor] | None:
        """Return an entry's (C, H, W) bf16 feature maps by name, or None if it is not there."""
        try:
            stored = load((self.folder / key).read_bytes())
        except (OSError, SafetensorError):
            return None
        with contextlib.suppress(OSError):  # A cache that is read-only still serves.
            os.utime(self.folder / key)
        return _dequantize(stored)

    def store(self, key: str, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keep (C, H, W) feature maps if there is room, and return them as `load` would."""
        stored = _quantize(maps)
        content = save(stored)
        with contextlib.suppress(OSError), _WRITING:
            self._write(self.folder / key, content)
        return _dequantize(stored)

    def _write(self, path: Path, content: bytes) -> None:
        if self._room < len(content) and not self._is_full:
            self._make_room(max(self.budget / _SURVEYS, len(content)))
        self._is_full = self._room < len(content)
        if not self._is_full:
            self._room -= len(content)
            temporary = path.with_name(f"{uuid.uuid4().hex}.unfinished")
            try:
                temporary.write_bytes(content)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    def _make_room(self, wanted: float) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # Another process may have deleted it.
                if _OWN_FILE.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        free = self.budget - sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if free < wanted and used < self._since:
                Path(path).unlink(missing_ok=True)
                free += size
        self._room = min(free, wanted)


def _quantize(maps: dict[str, Tensor]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, features in maps.items():
        cells = features.movedim(0, -1).float()
        scale = (cells.abs().amax(-1, keepdim=True) / _UNIT).clamp(min=1e-12).bfloat16()
        values = (cells / scale).round_().clamp_(-_UNIT, _UNIT).to(torch.int8)
        stored |= {name: values.contiguous(), f"{name}.scale": scale.contiguous()}
    return stored


def _dequantize(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: x.bfloat16().mul_(stored[f"{name}.scale"]).movedim(-1, 0)
        for name, x in stored.items()
        if x.dtype == torch.int8
    }
