"""Reading pickled weights and proposals without running any code from them."""

import io
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import torch

from ..utils.limits import require_size

__all__ = ["Placeholder", "read_pickle", "read_torch_file"]

_ALLOWED = re.compile(
    r"collections OrderedDict|_codecs encode|numpy (ndarray|dtype)"
    r"|numpy\._?core\.(multiarray (_reconstruct|scalar)|numeric _frombuffer)"
    r"|torch\._utils _rebuild_tensor_v2"
)
_STAND_INS: dict[str, Any] = {
    "detectron2.structures.boxes BoxMode": int,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils _rebuild_parameter_with_state": lambda tensor, *_: tensor,
    # PyTorch's own function unpickles these bytes with no restriction.
    "torch.storage _load_from_bytes": lambda data: torch.load(
        io.BytesIO(data), map_location="cpu", weights_only=True
    ),
}
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # In files before PyTorch 1.6.


class Placeholder(dict):
    """Stands for an object of a class that is never imported, and keeps only its items.

    Attributes:
        origin: the full name of that class.
    """

    origin = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __call__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (key := f"{module} {name}") in _STAND_INS:
            return _STAND_INS[key]
        if not _ALLOWED.fullmatch(key):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class Unpickler(_ArrayUnpickler):
    """Builds plain values, arrays and tensors, and a `Placeholder` for anything else."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except pickle.UnpicklingError:
            return type("Placeholder", (Placeholder,), {"origin": f"{module}.{name}"})


def load(file: Any, **options: Any) -> Any:
    """Do as `pickle.load` does. With `Unpickler`, this makes a `pickle_module` for PyTorch."""
    return Unpickler(file, **options).load()


def read_pickle(path: Path) -> Any:
    """Read plain values and arrays only. A damaged file can raise any exception."""
    require_size(path, "weights")
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def read_torch_file(path: Path) -> Any:
    """Read a file of `torch.save` or `pickle.dump` onto the CPU, whatever its name ends in."""
    with path.open("rb") as file:
        head = file.read(32)
        if not head.startswith(b"PK") and _TORCH_MAGIC not in head:
            file.seek(0)
            return load(file, encoding="latin1")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # TorchScript and tar files have been refused by other errors.
        return torch.load(path, "cpu", sys.modules[__name__], weights_only=False)
