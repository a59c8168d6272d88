"""Checking an exported file against the PyTorch model."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from .formats import Format
from .model import ExportableModel, OutputTensors

__all__ = ["agreement", "check_file", "synthetic_image"]

# Pixels for boxes and keypoints, and probabilities for scores and masks.
_TOLERANCES = {"boxes": 0.1, "scores": 1e-3, "classes": 0, "masks": 1e-2, "keypoints": 1.5}
# Rounding may tip a detection over a threshold, or swap two of nearly equal scores in NMS.
_MIN_AGREEMENT = 0.9


def synthetic_image(height: int, width: int) -> Tensor:
    """Return an (H, W, 3) uint8 image of blotches, with no flat area in which scores would tie."""
    generator = torch.Generator().manual_seed(0)
    layers = [torch.rand(1, 3, n, n, generator=generator) for n in (4, 12, 48)]
    mixed = torch.cat([F.interpolate(x, (height, width), mode="bicubic") for x in layers]).mean(0)
    return (mixed * 512 - 128).clamp(0, 255).byte().permute(1, 2, 0).contiguous()


def check_file(detector: ExportableModel, format: Format, file: Path, name: Path) -> None:
    """Raise an `InputError` unless an exported file detects what the PyTorch model does.

    The image is unlike the traced one, and the threshold is lowered until something is detected.

    Args:
        detector: the model that was exported.
        format: the file's format.
        file: the temporary file.
        name: the name that it is to have, for the message.
    """
    image = synthetic_image(333, 250)
    for threshold in float(detector.score_threshold), 1e-3, 0:
        detector.score_threshold.fill_(threshold)
        expected = detector.reference(image)
        if len(expected["scores"]):
            break
    share = agreement(expected, format.run(file, image, detector.score_threshold))
    if share < _MIN_AGREEMENT:
        raise InputError(
            f"{name} was not written: only {share:.0%} of its detections were PyTorch's. "
            "The model has a part that tracing does not capture."
        )


def agreement(expected: OutputTensors, actual: OutputTensors) -> float:
    """Return the share of detections that have their equal in the other set, in any order."""
    counts = len(expected["scores"]), len(actual["scores"])
    if min(counts) == 0:
        return float(max(counts) == 0)
    same = torch.ones(counts, dtype=torch.bool)
    for name in expected:
        one, other = (x[name].reshape(len(x[name]), -1).float() for x in (expected, actual))
        same &= torch.cdist(one, other, p=float("inf")) <= _TOLERANCES[name]
    return min(int(same.any(0).sum()), int(same.any(1).sum())) / max(counts)
