"""`ilod export`: a model as one ONNX or TorchScript file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.model_files import find_model
from ..config.loading import import_user_code, override
from ..errors import InputError
from ..export import export_model
from ..utils.ownership import OwnFiles

__all__ = ["export_to"]


def export_to(
    model: str | Path,
    out: str | Path,
    *,
    format: str = "onnx",
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    settings: Sequence[Any] = (),
) -> None:
    """Write a detector as one file, which needs neither ilod nor Detectron2.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        out: the file to write. Only an earlier export is replaced.
        format: "onnx" or "torchscript".
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        settings: config keys and their values in turn.
    """
    import_user_code(settings)
    files, out = find_model(model, config, class_names), Path(out).expanduser()
    if out.is_dir() or out.resolve() in [path.resolve() for path in files.paths]:
        raise InputError(f"{out} is a folder or one of the model's own files. Choose another name.")
    OwnFiles().require_replaceable([out])
    override(files.cfg, settings, "export")
    export_model(files.cfg, files.class_names, format, out)
