"""Writing a `Detector` in each format, and running what was written."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .detector import Detections, Detector

__all__ = ["FORMATS", "Format"]

_OPSET = 17  # RoIAlign has Detectron2's alignment from 16 on.


class Format(NamedTuple):
    packages: tuple[str, ...]
    write: Callable[[Detector, Tensor, Sequence[str], Path], None]
    run: Callable[[Path, Tensor, Tensor], Detections]  # Of a file, a picture and a threshold.


def _write_onnx(detector: Detector, picture: Tensor, names: Sequence[str], path: Path) -> None:
    import onnx

    if "keypoints" in detector.output_names:
        raise InputError("Detectron2's keypoint decoding has no ONNX form. Use torchscript.")
    axes = {name: {0: "detections"} for name in detector.output_names}
    torch.onnx.export(
        detector,
        (picture,),
        path,
        input_names=["picture"],
        output_names=detector.output_names,
        dynamic_axes=axes | {"picture": {0: "height", 1: "width"}},
        opset_version=_OPSET,
        dynamo=False,  # torch.export stops at Detectron2's data-dependent shapes.
    )
    model = onnx.load(path, format="protobuf")
    onnx.helper.set_model_props(model, {"class_names": json.dumps(list(names))})
    onnx.save(model, path, format="protobuf")


def _run_onnx(path: Path, picture: Tensor, threshold: Tensor) -> Detections:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(threshold.numpy())
    options.add_initializer("score_threshold", value)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    values = session.run(names, {"picture": picture.numpy()})
    return dict(zip(names, map(torch.from_numpy, values), strict=True))


def _write_script(detector: Detector, picture: Tensor, names: Sequence[str], path: Path) -> None:
    traced = torch.jit.trace(detector, picture, strict=False, check_trace=False)
    torch.jit.save(traced, path, {"class_names.json": json.dumps(list(names))})


def _run_script(path: Path, picture: Tensor, threshold: Tensor) -> Detections:
    module = torch.jit.load(path)
    module.score_threshold = threshold
    return module(picture)


FORMATS = {
    "onnx": Format(("onnx", "onnxruntime"), _write_onnx, _run_onnx),
    "torchscript": Format((), _write_script, _run_script),
}
