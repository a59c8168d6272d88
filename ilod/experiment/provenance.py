"""What decides a training's weights, so that a rerun can tell whether it is the same training."""

import hashlib
import json
import os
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
from ..utils.console import track
from ..utils.files import digest
from ..utils.paths import portable
from .method_code import code_digest

__all__ = ["evaluation_inputs", "from_version_1", "identity", "training_inputs"]

# These keys do not decide the weights: they say where a run computes and which steps it runs, or
# name data and weights, whose content is hashed instead.
_INCIDENTAL = [
    *("OUTPUT_DIR", "VIS_PERIOD", "CUDNN_BENCHMARK", "DATASETS.*", "DATALOADER.NUM_WORKERS"),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.META_ARCHITECTURE", "TEST.EVAL_PERIOD"),
    *("SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP.*", "ILOD.STEP", "ILOD.BASE_DIR", "ILOD.IMPORTS"),
    *("ILOD.PROTOCOL.*", "ILOD.PROPOSALS.*", "ILOD.INCREMENT.*", "ILOD.INPUT_FROM_DATA.*"),
    *("ILOD.CACHE_GB", "ILOD.FEATURE_CACHE.DIR", "ILOD.TEST_BATCH", "ILOD.CUDA_GRAPHS"),
]
_TEST_ONLY = ["TEST.*", "INPUT.*_TEST", "MODEL.ROI_HEADS.*_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"]
_USE_OF_AN_IMAGE = "complete_classes", "repeat"
_CODE = "the method's code"
_COMPUTING = ["ILOD.PRECISION", "ILOD.FAST_KERNELS"]


def training_inputs(cfg: CfgNode, class_names: Iterable[str], base: bool) -> dict[str, Any]:
    """Describe everything that decides a training's weights.

    Args:
        cfg: the training's config.
        class_names: in index order.
        base: whether it is a base step, which uses no method and so none of the methods' keys.

    Returns:
        A flat dict of settings and hashes, as training.json stores it.
    """
    settings = _without(portable(flatten(cfg)), _INCIDENTAL + _TEST_ONLY)
    if base:
        used = [
            *flatten(get_cfg()),
            *component_keys(cfg),
            "ILOD.SOLVER.*",
            "ILOD.FEW_IMAGES.*",
            *_COMPUTING,
        ]
        settings = _without(_only(settings, used), ["MODEL.RPN.PRE_NMS_TOPK_TEST"])
    else:
        teacher = ModelFolder(Path(cfg.MODEL.WEIGHTS).parent)
        for name, path in ("prototypes", teacher.prototypes), ("memory", teacher.method_memory):
            settings[f"the teacher's {name}"] = _file_digest(path) if path.is_file() else "none"
        settings[_CODE] = code_digest(get_method(cfg.ILOD.METHOD))
    return (
        settings
        | _proposal_limit(cfg, "TRAIN")
        | _classes_data_and_weights(cfg, class_names, cfg.DATASETS.TRAIN)
    )


def identity(cfg: CfgNode, class_names: Iterable[str], has_teacher: bool) -> dict[str, Any]:
    """Return the few `training_inputs` that say which run a finished model belongs to.

    Args:
        cfg: the training's config.
        class_names: in index order.
        has_teacher: whether MODEL.WEIGHTS is a teacher, whose hash is then included.
    """
    found = {"SEED": cfg.SEED, "ILOD.METHOD": cfg.ILOD.METHOD, "the class order": list(class_names)}
    if has_teacher and (teacher := Path(cfg.MODEL.WEIGHTS)).is_file():
        found["MODEL.WEIGHTS"] = _file_digest(teacher)
    return found


def evaluation_inputs(cfg: CfgNode, class_names: Iterable[str], dataset: str) -> dict[str, Any]:
    """Return a flat dict of all that decides a model's results on a registered `dataset`."""
    used = ["MODEL.*", *_TEST_ONLY, *_COMPUTING]
    settings = _without(_only(portable(flatten(cfg)), used), _INCIDENTAL)
    settings |= _proposal_limit(cfg, "TEST") | {"format_version": FORMAT_VERSION}
    return settings | conditions(dataset) | _classes_data_and_weights(cfg, class_names, [dataset])


def from_version_1(record: dict[str, Any], inputs: dict[str, Any], cfg: CfgNode) -> dict[str, Any]:
    """Translate a version 1 training.json, so that it can be compared with `training_inputs`.

    Version 1 hashed the data and the method's code differently. Each is hashed again in the old
    way, and where that matches the record, the new hash takes its place.

    Args:
        record: the stored file's content.
        inputs: the `training_inputs` of the training in hand, or some of them.
        cfg: that training's config.

    Returns:
        The translated record.
    """
    old_digests = {
        "the data": lambda: _version_1_data_digest(cfg.DATASETS.TRAIN),
        _CODE: lambda: _method_files(cfg.ILOD.METHOD),
    }
    keys = old_digests.keys() & inputs.keys() & record.keys()
    return portable(record) | {
        key: inputs[key] for key in keys if record[key] == old_digests[key]()
    }


def _proposal_limit(cfg: CfgNode, mode: str) -> dict[str, int]:
    key = f"PRECOMPUTED_PROPOSAL_TOPK_{mode}"
    return {f"DATASETS.{key}": cfg.DATASETS[key]} if cfg.MODEL.LOAD_PROPOSALS else {}


def _only(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if matches(key, patterns)}


def _without(settings: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not matches(key, patterns)}


def _classes_data_and_weights(
    cfg: CfgNode, class_names: Iterable[str], datasets: list[str]
) -> dict[str, Any]:
    path = Path(cfg.MODEL.WEIGHTS)
    weights = _file_digest(path) if path.is_file() else portable(cfg.MODEL.WEIGHTS)
    data = _data_digest(datasets, cfg.MODEL.MASK_ON)
    return {"the class order": list(class_names), "the data": data, "MODEL.WEIGHTS": weights}


def _method_files(name: str) -> str:
    outside = [kind for kind in get_method(name).__mro__[:-2] if kind.__module__[:5] != "ilod."]
    files = {Path(getattr(sys.modules.get(x.__module__), "__file__", "")) for x in outside}
    return " ".join(_file_digest(file) for file in sorted(files) if file.is_file())


def _file_digest(path: Path) -> str:
    return f"a file with hash {digest(path)[:12]}"


def _data_digest(datasets: list[str], masks: bool) -> str:
    """Hash the annotations and the images' content, so that moving a dataset changes nothing."""
    records = registered_records(datasets, masks)
    uses = ("".join(f"{key} {x[key]}" for key in _USE_OF_AN_IMAGE if key in x) for x in records)
    contents = zip(map(str.encode, uses), content_hashes(records), strict=True)
    return f"{len(records)} images with hash {_hash_records(records, contents)}"


def _version_1_data_digest(datasets: list[str]) -> str:
    """Version 1 hashed each image's first 16 kB and its size, and masks whatever the model."""
    records = registered_records(datasets, masks=True)
    total = _hash_records(records, map(_head_and_size, records))
    return f"{len(records)} pictures with hash {total}"


def _hash_records(records: list[Record], contents: Iterable[tuple[bytes, Any]]) -> str:
    """Hash records, each with some bytes and a JSON value that stand for its image."""
    total, encoder = hashlib.sha256(), json.JSONEncoder(sort_keys=True, default=repr)
    for record, (head, content) in zip(
        track(records, "Hashing annotations", brief=True), contents, strict=True
    ):
        total.update(head + encoder.encode((content, record.get("annotations"))).encode())
        if "proposal_boxes" in record:
            total.update(np.asarray(record["proposal_boxes"]).tobytes())
    return total.hexdigest()[:12]


def _head_and_size(record: Record) -> tuple[bytes, int]:
    with open(record["file_name"], "rb") as file:
        return file.read(16384), file.seek(0, os.SEEK_END)
