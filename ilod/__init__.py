"""Teach a trained Detectron2 detector new classes without forgetting the old ones.

Importing this package is quick: PyTorch and Detectron2 load when a name that needs them is used.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .errors import InputError

__version__ = "0.2.0"

# The module that defines each public name.
_HOMES = {
    "Detector": "predictor",
    "IncrementalRCNN": "modeling.meta_arch",
    "IncrementalTrainer": "engine.trainer",
    "Method": "methods",
    "SplitBackbone": "modeling.backbone",
    "add": "commands.add",
    "add_ilod_config": "registration",
    "edit": "commands.edit",
    "evaluate": "commands.evaluate",
    "export_to": "commands.export",
    "inspect": "commands.inspect",
    "predict": "commands.predict",
    "register_method": "methods",
    "train": "commands.train",
    "with_old_classes": "data.catalog",
}
__all__ = ["InputError", "require_detectron2", *_HOMES]


def require_detectron2() -> None:
    """Raise an error that says what to install, if Detectron2 is missing."""
    if find_spec("detectron2") is None:
        raise ModuleNotFoundError(
            "ilod needs Detectron2, which is not on PyPI. Install it, with its PyTorch, by\n"
            "    conda install -c conda-forge detectron2 py-opencv\n"
            "or run `make env` in a clone of ilod. To compile it yourself, see "
            "https://github.com/facebookresearch/detectron2",
            name="detectron2",
        )


def __getattr__(name: str) -> Any:
    if name in ("data", "losses", "methods"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_detectron2()
    import_module(".registration", __name__)
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
