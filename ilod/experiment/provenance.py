"""What decides a training's weights, so that a rerun can tell whether it is the same training."""

import hashlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode, get_cfg

from ..checkpoint.model_folder import ModelFolder
from ..checkpoint.version import FORMAT_VERSION
from ..config.components import component_keys
from ..config.keys import flatten, matches
from ..data.identity import content_hashes
from ..data.loaders import registered_records
from ..data.readers.dataset import Record
from ..evaluation.results import conditions
from ..methods import get_method
from ..utils.files import digest
from ..utils.paths import portable
from .method_code import code_digest

__all__ = ["evaluation_inputs", "from_version_1", "identity", "training_inputs"]

# How and where a run computes, and which steps it runs. The data and weights are hashed instead.
_INCIDENTAL = [
    *("OUTPUT_DIR", "VIS_PERIOD", "CUDNN_BENCHMARK", "DATASETS.*", "DATALOADER.NUM_WORKERS"),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.META_ARCHITECTURE", "TEST.EVAL_PERIOD"),
    *("SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP.*", "ILOD.STEP", "ILOD.BASE_DIR", "ILOD.IMPORTS"),
    *("ILOD.PROTOCOL.*", "ILOD.PROPOSALS.*", "ILOD.INCREMENT.*"),
    *("ILOD.CACHE_GB", "ILOD.TEST_BATCH", "ILOD.CUDA_GRAPHS"),
]
_TEST_ONLY = ["TEST.*", "INPUT.*_TEST", "MODEL.ROI_HEADS.*_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"]
_CODE = "the method's code"
_COMPUTING = ["ILOD.PRECISION", "ILOD.FAST_KERNELS"]


def training_inputs(cfg: CfgNode, class_names: Iterable[str], base: bool) -> dict[str, Any]:
    """A base step uses no method, so it depends on no method's keys."""
    settings = _without(portable(flatten(cfg)), _INCIDENTAL + _TEST_ONLY)
    if base:
        used = [*flatten(get_cfg()), *component_keys(cfg), "ILOD.SOLVER.*", *_COMPUTING]
        settings = _without(_only(settings, used), ["MODEL.RPN.PRE_NMS_TOPK_TEST"])
    else:
        teacher = ModelFolder(Path(cfg.MODEL.WEIGHTS).parent)
        for name, path in ("prototypes", teacher.prototypes), ("memory", teacher.method_memory):
            settings[f"the teacher's {name}"] = _file_digest(path) if path.is_file() else "none"
        settings[_CODE] = code_digest(get_method(cfg.ILOD.METHOD))
    return settings | _proposal_limit(cfg, "TRAIN") | _common(cfg, class_names, cfg.DATASETS.TRAIN)


def identity(cfg: CfgNode, class_names: Iterable[str], has_teacher: bool) -> dict[str, Any]:
    """The part of `training_inputs` that says whose result a finished model is."""
    found = {"SEED": cfg.SEED, "ILOD.METHOD": cfg.ILOD.METHOD, "the class order": list(class_names)}
    if has_teacher and (teacher := Path(cfg.MODEL.WEIGHTS)).is_file():
        found["MODEL.WEIGHTS"] = _file_digest(teacher)
    return found


def evaluation_inputs(cfg: CfgNode, class_names: Iterable[str], dataset: str) -> dict[str, Any]:
    used = ["MODEL.*", *_TEST_ONLY, *_COMPUTING]
    settings = _without(_only(portable(flatten(cfg)), used), _INCIDENTAL)
    settings |= _proposal_limit(cfg, "TEST") | {"format_version": FORMAT_VERSION}
    return settings | conditions(dataset) | _common(cfg, class_names, [dataset])


def from_version_1(record: dict[str, Any], inputs: dict[str, Any], cfg: CfgNode) -> dict[str, Any]:
    """Bring a version 1 training.json into today's terms.

    It hashed the start of each image, and the files of an outside method. Where those hashes are
    the same for the training in hand, that training's own values take their place.

    Args:
        record: the stored file's content.
        inputs: the `training_inputs` of the training in hand, or some of them.
        cfg: that training's config.
    """
    then = {
        "the data": lambda: _data_digest(cfg.DATASETS.TRAIN, version=1),
        _CODE: lambda: _method_files(cfg.ILOD.METHOD),
    }
    same = [key for key in then if key in inputs and key in record and record[key] == then[key]()]
    return portable(record) | {key: inputs[key] for key in same}


def _proposal_limit(cfg: CfgNode, phase: str) -> dict[str, int]:
    key = f"PRECOMPUTED_PROPOSAL_TOPK_{phase}"
    return {f"DATASETS.{key}": cfg.DATASETS[key]} if cfg.MODEL.LOAD_PROPOSALS else {}


def _only(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if matches(key, patterns)}


def _without(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    dropped = _only(settings, patterns)
    return {key: value for key, value in settings.items() if key not in dropped}


def _common(cfg: CfgNode, class_names: Iterable[str], datasets: list[str]) -> dict[str, Any]:
    weights = Path(cfg.MODEL.WEIGHTS)
    return {
        "the class order": list(class_names),
        "the data": _data_digest(datasets),
        "MODEL.WEIGHTS": _file_digest(weights)
        if weights.is_file()
        else portable(cfg.MODEL.WEIGHTS),
    }


def _method_files(name: str) -> str:
    outside = [kind for kind in get_method(name).__mro__[:-2] if kind.__module__[:5] != "ilod."]
    files = {Path(getattr(sys.modules.get(x.__module__), "__file__", "")) for x in outside}
    return " ".join(_file_digest(file) for file in sorted(files) if file.is_file())


def _file_digest(path: Path) -> str:
    return f"a file with hash {digest(path)[:12]}"


def _data_digest(datasets: list[str], version: int = FORMAT_VERSION) -> str:
    """Images count by content, so that moving a dataset changes nothing."""
    records, total = registered_records(datasets), hashlib.sha256()
    contents: Iterable[Any] = map(_start, records) if version == 1 else content_hashes(records)
    for record, content in zip(records, contents, strict=True):
        head, whole = content if version == 1 else (b"", content)
        described = whole, record.get("annotations")
        total.update(head + json.dumps(described, sort_keys=True, default=repr).encode())
        if "proposal_boxes" in record:
            total.update(np.asarray(record["proposal_boxes"]).tobytes())
    noun = "pictures" if version == 1 else "images"
    return f"{len(records)} {noun} with hash {total.hexdigest()[:12]}"


def _start(record: Record) -> Any:
    with open(record["file_name"], "rb") as file:
        return file.read(16384), file.seek(0, 2)
