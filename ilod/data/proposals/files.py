"""Detectron2's and Detectron's files of precomputed proposals, read without running code."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from detectron2.structures import BoxMode

from ...checkpoint.pickles import read_pickle
from ...errors import InputError
from ...utils.files import write_bytes
from .edgeboxes import Proposals

__all__ = ["read_proposals", "write_proposals"]


def read_proposals(path: Path) -> dict[str, Proposals]:
    """Read a proposal file, and return each image's proposals by its id as a string."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file of proposals.")
    try:
        content = read_pickle(path)
        ids = content["indexes" if "indexes" in content else "ids"]
        scores = content["scores" if "scores" in content else "objectness_logits"]
        mode = BoxMode(content.get("bbox_mode", BoxMode.XYXY_ABS))
        rows = zip(ids, content["boxes"], scores, strict=True)
        return {str(key): _best_first(key, boxes, values, mode) for key, boxes, values in rows}
    except Exception as error:  # A damaged pickle can raise any.
        raise InputError(
            f'{path} is not a file of proposals, with "ids", "boxes" and "objectness_logits" for '
            f"each image: {error}."
        ) from error


def _best_first(key: object, boxes: np.ndarray, scores: np.ndarray, mode: BoxMode) -> Proposals:
    boxes, scores = np.asarray(boxes, np.float32), np.asarray(scores, np.float32).ravel()
    if mode not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS):
        raise ValueError(f"its boxes are {mode.name}")
    if boxes.size != 4 * len(scores) or not np.isfinite(boxes).all():
        raise ValueError(f"image {key} does not have four finite numbers for each score")
    order = np.argsort(-scores, kind="stable")
    boxes = BoxMode.convert(boxes.reshape(-1, 4)[order], mode, BoxMode.XYXY_ABS)
    return Proposals(boxes, scores[order])


def write_proposals(path: Path, proposals: Mapping[str, Proposals]) -> None:
    """Write proposals by image id, in the format that Detectron2 loads."""
    content = {
        "ids": list(proposals),
        "boxes": [x.boxes for x in proposals.values()],
        "objectness_logits": [x.scores for x in proposals.values()],
        "bbox_mode": BoxMode.XYXY_ABS.value,
    }
    write_bytes(path, pickle.dumps(content, protocol=4))
