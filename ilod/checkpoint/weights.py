"""Reading weights, and loading them strictly: what does not fit the model is an error."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import convert_basic_c2_names
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ..errors import InputError, first_line
from ..utils.files import write_bytes
from ..utils.limits import require_size
from .pickles import Placeholder, read_torch_file

__all__ = [
    "CLASSIFIER",
    "PER_CLASS",
    "State",
    "classes_in",
    "count_classes",
    "grow_head",
    "load_backbone",
    "load_strictly",
    "read_checkpoint",
    "read_tensors",
    "write_tensors",
]

State = dict[str, Tensor]

# The keys of the layers that have a row, or several, for each class.
CLASSIFIER = re.compile(r"roi_heads\.box_predictor\.(\d+\.)?cls_score\.(weight|bias)")
PER_CLASS = re.compile(r"roi_heads\.(box_predictor\.bbox_pred|mask_head\.predictor)\.(weight|bias)")
# Old checkpoints hold settings that now come from the config, and Caffe2's optimizer state.
_NOT_WEIGHTS = re.compile(r"pixel_(mean|std)|.*anchor_generator\.cell_anchors.*|.*_momentum")
_COUNTER = "num_batches_tracked"  # BatchNorm has it and FrozenBN does not. It changes no output.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_MODEL_KEYS = "model", "state_dict", "model_state_dict", "blobs"
_IMAGENET_HEAD = re.compile(r"(fc|fc1000|pred|linear|stem\.fc)\..*|.*num_batches_tracked")
_TORCHVISION_NAMES = [
    (r"^(conv1|bn1)\.", r"stem.\1."),
    (r"^layer(\d)", lambda found: f"res{int(found[1]) + 1}"),
    (r"\bbn(\d)\.", r"conv\1.norm."),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]


def read_checkpoint(name: str) -> dict[str, Any]:
    """Read a .pth, .pkl or .safetensors file, a detectron2:// address or a "timm/..." name.

    No file can run code. An object of a class that is not a plain value is left unbuilt.

    Returns:
        The file's content, with the weights under "model" by Detectron2's names, wherever the
        training framework put them.
    """
    path = _locate(name)
    try:
        require_size(path, "weights", _unpacked_size(path))
        content = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
        return {**content, "model": _select_detector(_find_tensors(content, name), name)}
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{name} is damaged, or is not a checkpoint of tensors and plain values "
            f"({type(error).__name__}: {first_line(error)[:120]})."
        ) from error


def read_tensors(path: Path) -> State:
    """Read an optional .safetensors file of a model folder."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to go on without.") from error


def write_tensors(path: Path, tensors: State) -> None:
    """Write named tensors as a .safetensors file, whole or not at all."""
    write_bytes(path, save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}))


def _find_tensors(content: dict[str, Any], name: str) -> State:
    """Return the tensors under the usual key for a model, or else all tensors, by dotted key."""
    places = [content[key] for key in _MODEL_KEYS if isinstance(content.get(key), dict)]
    usual = next(filter(None, places), places[0] if places else content)
    if isinstance(usual, Placeholder) and not usual:
        raise InputError(
            f"{name} holds a whole pickled {usual.origin}, which cannot be read without running "
            'code. Save the weights alone: torch.save({"model": model.state_dict()}, FILE).'
        )
    found, pending, seen = {}, [("", usual)], set()
    while pending:
        prefix, tree = pending.pop()
        for key, value in tree.items():
            if isinstance(value, Tensor | np.ndarray):
                found[_WRAPPERS.sub("", f"{prefix}{key}")] = torch.as_tensor(value).detach()
            elif isinstance(value, dict) and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{prefix}{key}.", value))
    if not found:
        raise ValueError("it holds no tensor")
    return found


def _select_detector(state: State, name: str) -> State:
    """Remove the prefix that a wrapper gave a detector's weights, and drop other tensors."""
    prefixes = {key[: x.start()] for key in state if (x := CLASSIFIER.search(key))} or {""}
    prefix = min(prefixes, key=lambda x: (x not in ("", "model."), x))
    if prefix not in ("", "model.") and len(prefixes) > 1:
        raise InputError(
            f"{name} holds several detectors, under {' and '.join(sorted(prefixes))} "
            "Save the state_dict() of the one to use."
        )
    others = tuple(prefixes - {prefix})
    own = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    return {k: x for k, x in own.items() if not (_NOT_WEIGHTS.fullmatch(k) or k.startswith(others))}


def _unpacked_size(path: Path) -> int:
    with path.open("rb") as file:
        if file.read(2) != b"PK" or path.suffix == ".safetensors":
            return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"timm/[\w.-]+", name)) and not Path(name).exists()


def _locate(name: str) -> Path:
    try:
        if _is_hub_name(name):
            return _download(name)
        path = Path(PathManager.get_local_path(name)).expanduser()
    except Exception as error:  # Each download library has errors of its own.
        raise InputError(f"Cannot download the weights {name}: {error}") from error
    if not path.is_file():
        raise InputError(f"{name}: there is no such weights file.")
    return path


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "model.safetensors")
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors"))


def count_classes(state: State) -> int | None:
    """Return the number of classes in a detector's weights, or None for those of a backbone."""
    return next((len(x) - 1 for key, x in state.items() if CLASSIFIER.fullmatch(key)), None)


def classes_in(name: str) -> int | None:
    """Return `count_classes` of a weights file. A "timm/..." name gives None with no download."""
    return None if _is_hub_name(name) or not name else count_classes(read_checkpoint(name)["model"])


def grow_head(old: State, fresh: State) -> State:
    """Add rows for new classes to a detector's per-class layers.

    Args:
        old: the trained detector's weights.
        fresh: the weights of a newly built model that has the old and the new classes.

    Returns:
        `old` with the new classes' rows of `fresh`. Old rows keep their place, and the classifier's
        background row moves to the end.
    """
    grown, known, total = dict(old), count_classes(old) or 0, count_classes(fresh) or 0
    for key, rows in old.items():
        wanted = fresh.get(key, rows).cpu()
        if len(wanted.shape) and len(wanted) > len(rows) and wanted.shape[1:] == rows.shape[1:]:
            if CLASSIFIER.fullmatch(key):
                grown[key] = torch.cat([rows[:-1], wanted[len(rows) - 1 : -1], rows[-1:]])
            elif PER_CLASS.fullmatch(key) and len(rows) * total == len(wanted) * known:
                grown[key] = torch.cat([rows, wanted[len(rows) :]])
    return grown


def load_strictly(model: nn.Module, state: State, name: str) -> None:
    """Load a whole detector, or raise an `InputError` that says what does not fit.

    Args:
        model: the detector to load into.
        state: its weights.
        name: where they are from, for the error.
    """
    wanted = model.state_dict()
    state = {key: x for key, x in state.items() if key in wanted or not key.endswith(_COUNTER)}
    state = {key: x for key, x in wanted.items() if key.endswith(_COUNTER)} | state
    _require_fit(wanted, state, name)
    model.load_state_dict(state)


def load_backbone(model: nn.Module, state: State, name: str, cfg: CfgNode) -> None:
    """Load ImageNet weights, named as by torchvision, timm, Detectron2 or Caffe2.

    Args:
        model: a detector. Its backbone is loaded, and so is the res5 of a C4 head.
        state: the weights.
        name: where they are from, for errors.
        cfg: the model's config, whose input settings must suit the weights.
    """
    if "conv1_w" in state:
        state = dict(zip(convert_basic_c2_names(list(state)), state.values(), strict=True))
    elif "layer1.0.conv1.weight" in state:
        _require_torchvision_settings(cfg, name)
        for pattern, replacement in _TORCHVISION_NAMES:
            state = {re.sub(pattern, replacement, key): value for key, value in state.items()}  # type: ignore[call-overload]
    current = model.state_dict()
    body = "backbone.bottom_up." if hasattr(model.backbone, "bottom_up") else "backbone."
    places = {  # C4 keeps res5 in its box head.
        key.removeprefix(body).removeprefix("roi_heads."): key
        for key in current
        if key.startswith((body, "roi_heads.res5.")) and not _IMAGENET_HEAD.fullmatch(key)
    }
    state = {key.removeprefix(body): value for key, value in state.items()}
    state = {key: value for key, value in state.items() if not _IMAGENET_HEAD.fullmatch(key)}
    stages = {key.partition(".")[0] for key in places}
    unused = {f"res{stage}" for stage in range(2, 6)} - stages
    state = {key: value for key, value in state.items() if key.partition(".")[0] not in unused}
    # Caffe2 weights have the statistics folded into the scale and shift, and unused biases.
    if not any(key.endswith("running_var") for key in state):
        state |= {key: current[place] for key, place in places.items() if ".running_" in key}
        state = {k: v for k, v in state.items() if k in places or not k.endswith(".bias")}
    _require_fit({key: current[place] for key, place in places.items()}, state, name)
    model.load_state_dict(current | {places[key]: value for key, value in state.items()})


def _require_torchvision_settings(cfg: CfgNode, name: str) -> None:
    """With any other settings such weights load cleanly and give wrong features."""
    resnets = cfg.MODEL.RESNETS
    wrong = {
        "MODEL.RESNETS.STRIDE_IN_1X1 False": resnets.STRIDE_IN_1X1 and resnets.DEPTH >= 50,
        "INPUT.FORMAT RGB": cfg.INPUT.FORMAT != "RGB",
        "MODEL.PIXEL_STD [58.395, 57.12, 57.375]": min(cfg.MODEL.PIXEL_STD) < 2,
    }
    if needed := [setting for setting, is_wrong in wrong.items() if is_wrong]:
        raise InputError(f"{name} holds torchvision-style weights, which need {', '.join(needed)}.")


def _require_fit(wanted: State, found: State, name: str) -> None:
    faults = {
        "lacks": [key for key in wanted if key not in found],
        "has no place in the model for": [key for key in found if key not in wanted],
        "has the wrong shape for": [
            f"{key} ({_shape(found[key])}, not {_shape(value)})"
            for key, value in wanted.items()
            if key in found and found[key].shape != value.shape
        ],
    }
    causes = [
        f"{fault} {keys[0]}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
        for fault, keys in faults.items()
        if keys
    ]
    if causes:
        raise InputError(
            f"{name} does not fit the model that the config describes: it {'; it '.join(causes)}."
        )


def _shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))
