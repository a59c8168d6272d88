"""What decides a training's weights, so that a rerun can tell whether it is the same training."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode, get_cfg

from ..data.fingerprint import fingerprint
from ..data.loaders import registered_records
from ..evaluation.results import conditions
from ..files import digest
from ..methods import get_method
from ..model_folder import ModelFolder
from ..settings import flatten

__all__ = ["evaluation_inputs", "identity", "training_inputs"]

# How and where a run computes, and which steps it runs. The data and weights are hashed instead.
_INCIDENTAL = [
    *("OUTPUT_DIR", "VIS_PERIOD", "CUDNN_BENCHMARK", "DATASETS.*", "DATALOADER.NUM_WORKERS"),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.META_ARCHITECTURE", "TEST.EVAL_PERIOD"),
    *("SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP.*", "ILOD.STEP", "ILOD.BASE_DIR", "ILOD.IMPORTS"),
    *("ILOD.PROTOCOL.*", "ILOD.PROPOSALS.*", "ILOD.INCREMENT.*"),
    *("ILOD.CACHE_GB", "ILOD.TEST_BATCH", "ILOD.CUDA_GRAPHS"),
]
_TEST_ONLY = ["TEST.*", "INPUT.*_TEST", "MODEL.ROI_HEADS.*_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"]
_COMPUTING = ["ILOD.PRECISION", "ILOD.FAST_KERNELS"]


def training_inputs(cfg: CfgNode, class_names: Iterable[str], base: bool) -> dict[str, Any]:
    """A base step uses no method, so it depends on no method's keys."""
    settings = _without(flatten(cfg), _INCIDENTAL + _TEST_ONLY)
    if base:
        used = [*flatten(get_cfg()), "ILOD.SOLVER.*", *_COMPUTING]
        settings = _without(_only(settings, used), ["MODEL.RPN.PRE_NMS_TOPK_TEST"])
    else:
        prototypes = ModelFolder(Path(cfg.MODEL.WEIGHTS).parent).prototypes
        settings["the teacher's prototypes"] = (
            _file_digest(prototypes) if prototypes.is_file() else "none"
        )
        settings |= _method_code(cfg.ILOD.METHOD)
    return settings | _proposal_limit(cfg, "TRAIN") | _common(cfg, class_names, cfg.DATASETS.TRAIN)


def identity(cfg: CfgNode, class_names: Iterable[str], has_teacher: bool) -> dict[str, Any]:
    """The part of `training_inputs` that says whose result a finished model is."""
    found = {"SEED": cfg.SEED, "ILOD.METHOD": cfg.ILOD.METHOD, "the class order": list(class_names)}
    if has_teacher and (teacher := Path(cfg.MODEL.WEIGHTS)).is_file():
        found["MODEL.WEIGHTS"] = _file_digest(teacher)
    return found


def evaluation_inputs(cfg: CfgNode, class_names: Iterable[str], dataset: str) -> dict[str, Any]:
    used = ["MODEL.*", *_TEST_ONLY, *_COMPUTING]
    settings = _without(_only(flatten(cfg), used), _INCIDENTAL) | _proposal_limit(cfg, "TEST")
    return settings | conditions(dataset) | _common(cfg, class_names, [dataset])


def _proposal_limit(cfg: CfgNode, phase: str) -> dict[str, int]:
    key = f"PRECOMPUTED_PROPOSAL_TOPK_{phase}"
    return {f"DATASETS.{key}": cfg.DATASETS[key]} if cfg.MODEL.LOAD_PROPOSALS else {}


def _only(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    exact, wild = set(patterns), [pattern for pattern in patterns if "*" in pattern]
    return {
        key: value
        for key, value in settings.items()
        if key in exact or any(fnmatchcase(key, pattern) for pattern in wild)
    }


def _without(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    dropped = _only(settings, patterns)
    return {key: value for key, value in settings.items() if key not in dropped}


def _common(cfg: CfgNode, class_names: Iterable[str], datasets: list[str]) -> dict[str, Any]:
    weights = Path(cfg.MODEL.WEIGHTS)
    return {
        "the class order": list(class_names),
        "the data": _data_digest(datasets),
        "MODEL.WEIGHTS": _file_digest(weights) if weights.is_file() else cfg.MODEL.WEIGHTS,
    }


def _method_code(name: str) -> dict[str, str]:
    """A user's method is what its source says."""
    outside = [kind for kind in get_method(name).__mro__[:-2] if kind.__module__[:5] != "ilod."]
    files = sorted({Path(inspect.getfile(kind)) for kind in outside})
    return {"the method's code": " ".join(_file_digest(x) for x in files if x.is_file())}


def _file_digest(path: Path) -> str:
    return f"a file with hash {digest(path)[:12]}"


def _data_digest(datasets: list[str]) -> str:
    """Pictures count by content, so that moving a data set changes nothing."""
    records, total = registered_records(datasets), hashlib.sha256()
    for record in records:
        head, length = fingerprint(record["file_name"])
        described = length, record.get("annotations")
        total.update(head + json.dumps(described, sort_keys=True, default=repr).encode())
        if "proposal_boxes" in record:
            total.update(np.asarray(record["proposal_boxes"]).tobytes())
    return f"{len(records)} pictures with hash {total.hexdigest()[:12]}"
