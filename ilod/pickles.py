"""Reading Detectron2's pickled weights and proposals without running any code from them."""

import pickle
import re
from pathlib import Path
from typing import Any

from .limits import require_size

__all__ = ["read_pickle"]

_ALLOWED = re.compile(
    r"collections OrderedDict|_codecs encode|numpy (ndarray|dtype)"
    r"|numpy\._?core\.(multiarray (_reconstruct|scalar)|numeric _frombuffer)"
)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("detectron2.structures.boxes", "BoxMode"):
            return int
        if not _ALLOWED.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def read_pickle(path: Path) -> Any:
    """Plain values and NumPy arrays only. A damaged file can raise any exception."""
    require_size(path, "weights")
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()
