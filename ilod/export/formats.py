"""Writing an `ExportableModel` in each format, and running what was written."""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .model import ExportableModel, OutputTensors

__all__ = ["FORMATS", "Format"]

_OPSET = 17  # RoIAlign has Detectron2's alignment from 16 on.


class Format(NamedTuple):
    """An export format: the packages that it needs, and how to write and run a file."""

    packages: tuple[str, ...]
    write: Callable[
        [ExportableModel, Tensor, Mapping[str, list], Path], None
    ]  # With metadata, by name.
    run: Callable[[Path, Tensor, Tensor], OutputTensors]  # Takes a file, an image and a threshold.


def _write_onnx(
    detector: ExportableModel, image: Tensor, metadata: Mapping[str, list], path: Path
) -> None:
    import onnx

    if "keypoints" in detector.output_names:
        raise InputError("Detectron2's keypoint decoding has no ONNX form. Use torchscript.")
    axes = {name: {0: "detections"} for name in detector.output_names}
    content: Any = io.BytesIO()  # Writing by itself, PyTorch would not say that a disk is full.
    torch.onnx.export(
        detector,
        (image,),
        content,
        input_names=["picture"],
        output_names=detector.output_names,
        dynamic_axes=axes | {"picture": {0: "height", 1: "width"}},
        opset_version=_OPSET,
        dynamo=False,  # torch.export stops at Detectron2's data-dependent shapes.
    )
    model = onnx.load_from_string(content.getvalue())
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    onnx.save(model, path, format="protobuf")


def _run_onnx(path: Path, image: Tensor, threshold: Tensor) -> OutputTensors:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(threshold.numpy())
    options.add_initializer("score_threshold", value)
    session = onnxruntime.InferenceSession(
        path.read_bytes(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    values = session.run(names, {"picture": image.numpy()})
    return dict(zip(names, map(torch.from_numpy, values), strict=True))


def _write_script(
    detector: ExportableModel, image: Tensor, metadata: Mapping[str, list], path: Path
) -> None:
    traced = torch.jit.trace(detector, image, strict=False, check_trace=False)
    content = io.BytesIO()
    torch.jit.save(traced, content, {f"{key}.json": json.dumps(x) for key, x in metadata.items()})
    # The debug records are the tracer's stack frames, with this machine's paths in them.
    with zipfile.ZipFile(content) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.infolist():
            if not member.filename.endswith(".debug_pkl"):
                member.extra = b""  # PyTorch's padding, which fits only the old offsets.
                target.writestr(copy(member), source.read(member))


def _run_script(path: Path, image: Tensor, threshold: Tensor) -> OutputTensors:
    module = torch.jit.load(io.BytesIO(path.read_bytes()))
    module.score_threshold = threshold
    return module(image)


FORMATS = {
    "onnx": Format(("onnx", "onnxruntime"), _write_onnx, _run_onnx),
    "torchscript": Format((), _write_script, _run_script),
}
