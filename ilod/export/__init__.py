"""A detector as one ONNX or TorchScript file, which needs neither ilod nor Detectron2."""

import logging
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from detectron2.config import CfgNode

from .. import registration  # noqa: F401
from ..checkpoint.model_folder import thresholds_of
from ..errors import InputError
from ..evaluation.precision_recall import threshold_array
from ..utils.ownership import OwnFiles
from .check import check_file, synthetic_image
from .formats import FORMATS
from .model import ExportableModel

__all__ = ["FORMATS", "export_model"]

logger = logging.getLogger(__name__)


def export_model(cfg: CfgNode, class_names: Sequence[str], format: str, out: Path) -> None:
    """Write a detector as one file, if that file then detects as the detector does.

    Args:
        cfg: the detector's config, with its MODEL.WEIGHTS.
        class_names: a name for each of its classes.
        format: a key of `FORMATS`.
        out: the file to write. Only an earlier export is replaced.
    """
    if format not in FORMATS:
        raise InputError(f"There is no export format {format!r}. Use {' or '.join(FORMATS)}.")
    if missing := " ".join(name for name in FORMATS[format].packages if find_spec(name) is None):
        raise InputError(f"Exporting to {format} needs more packages: pip install {missing}")
    if len(class_names) != (count := cfg.MODEL.ROI_HEADS.NUM_CLASSES):
        raise InputError(f"{cfg.MODEL.WEIGHTS} has {count} classes, but {len(class_names)} names.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write.")
    if out.resolve() == Path(cfg.MODEL.WEIGHTS).resolve():
        raise InputError(f"{out} holds the weights to export. Name another file to write.")

    detector, metadata = ExportableModel.load(cfg), _metadata(cfg, class_names)
    with OwnFiles().writing(out) as file, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of each assertion in Detectron2.
        try:
            FORMATS[format].write(detector, synthetic_image(96, 128), metadata, file)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise InputError(f"{cfg.MODEL.WEIGHTS} has no {format} form: {cause}") from error
        check_file(detector, FORMATS[format], file, out)


def _metadata(cfg: CfgNode, class_names: Sequence[str]) -> dict[str, list]:
    """Return the class names and each class's threshold, both in index order."""
    stored = thresholds_of(cfg.MODEL.WEIGHTS, class_names)
    cut = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    if lower := [name for name, threshold in stored.items() if threshold < cut]:
        logger.warning(
            "The file will give no detection under %g, though the thresholds of %s are lower. To "
            "use those, export with a lower MODEL.ROI_HEADS.SCORE_THRESH_TEST.",
            cut,
            ", ".join(lower),
        )
    thresholds = threshold_array(stored, class_names).tolist()
    return {"class_names": list(class_names), "thresholds": thresholds}
