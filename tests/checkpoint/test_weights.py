import os
import pickle
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from detectron2.config import get_cfg
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from safetensors.torch import save_file

import tiny
from ilod import InputError
from ilod.checkpoint.weights import load_strictly, read_checkpoint
from ilod.config.loading import SHIPPED, load_config


def imagenet(tmp_path, depth):
    resnet = getattr(torchvision.models, f"resnet{depth}")().eval()
    for module in resnet.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(2, 4)
    save_file(resnet.state_dict(), path := tmp_path / "imagenet.safetensors")
    return resnet, str(path)


def build(detector, *pairs):
    return build_model(load_config(SHIPPED / f"detectors/{detector}.yaml", pairs))


@pytest.mark.parametrize("detector", ["r18_fpn", "r34_fpn", "r50_c4", "r101_c4", "r101_fpn"])
def test_imagenet_weights_give_torchvisions_features(tmp_path, detector):
    resnet, path = imagenet(tmp_path, detector[1:].partition("_")[0])
    model, x = (
        build(detector, "MODEL.WEIGHTS", path, "MODEL.DEVICE", "cpu"),
        torch.randn(1, 3, 64, 64),
    )
    if detector.endswith("c4"):
        found = model.roi_heads.res5(model.backbone(x)["res4"])
    else:
        found = model.backbone.bottom_up(x)["res5"]
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_name_is_fetched_from_hugging_face(tmp_path, monkeypatch):
    resnet, path = imagenet(tmp_path, 18)
    asked = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *x: asked.append(x) or path)
    model = build("r18_fpn", "MODEL.DEVICE", "cpu")
    assert asked == [("timm/resnet18.tv_in1k", "model.safetensors")]
    assert torch.equal(model.backbone.bottom_up.stem.conv1.weight, resnet.conv1.weight)


@pytest.mark.parametrize(
    ("depth", "detector", "pairs", "cause"),
    [
        (18, "r34_fpn", [], "lacks res2.2"),
        (34, "r18_fpn", [], "no place in the model for res2.2"),
        (50, "r50_c4", ["MODEL.RESNETS.STRIDE_IN_1X1", "True"], "STRIDE_IN_1X1 False"),
        (18, "r18_fpn", ["INPUT.FORMAT", "BGR"], "INPUT.FORMAT RGB"),
    ],
)
def test_imagenet_weights_that_do_not_fit_are_refused(tmp_path, depth, detector, pairs, cause):
    with pytest.raises(InputError, match=cause):
        build(detector, "MODEL.WEIGHTS", imagenet(tmp_path, depth)[1], *pairs)


def test_caffe2_imagenet_weights_load(tmp_path):
    state, blobs = tiny.stock(tiny.config()).state_dict(), {"fc1000_w": 0.0, "conv1_b": 1.0}
    renames = [
        ("backbone.", ""), ("roi_heads.", ""), ("stem.conv1.norm", "res_conv1.norm"),
        ("stem.conv1", "conv1"), (".shortcut", "_branch1"), (".conv1", "_branch2a"),
        (".conv2", "_branch2b"), (".conv3", "_branch2c"), (".norm.weight", "_bn_s"),
        (".norm.bias", "_bn_b"), (".weight", "_w"), (".", "_"),
    ]  # fmt: skip
    keys = [key for key in state if ("res" in key or "stem" in key) and "running" not in key]
    for key in keys:
        name = key
        for old, new in renames:
            name = name.replace(old, new)
        blobs[name] = state[key].numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs))
    loaded = build_model(tiny.config(values={"MODEL.WEIGHTS": str(tmp_path / "R-50.pkl")}))
    assert all(torch.equal(loaded.state_dict()[key], state[key]) for key in keys)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"MODEL.RESNETS.WIDTH_PER_GROUP": 16}, "wrong shape"),
        ({"MODEL.RESNETS.DEPTH": 101}, "no place"),
    ],
)
def test_a_detector_that_does_not_fit_is_refused(tmp_path, other, cause):
    path = tiny.checkpoint(tmp_path, tiny.config(values=other))
    with pytest.raises(InputError, match=rf"stock0\.pth does not fit .*{cause}"):
        build_model(tiny.config(values={"MODEL.WEIGHTS": path}))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", [".pkl", ".pth"])
def test_a_checkpoint_cannot_run_code(tmp_path, suffix):
    content, path = {"model": MakesAFolder(tmp_path / "made")}, tmp_path / f"model{suffix}"
    torch.save(content, path) if suffix == ".pth" else path.write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=path.name):
        read_checkpoint(str(path))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>"])
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.pth"):
        read_checkpoint(str(tmp_path / "model.pth"))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"model": x, "lr": np.float64(0.1), "args": Namespace(out=Path("a"))},
        lambda x: {
            "state_dict": prefixed("model.", x) | {"loss.w": torch.ones(1)},
            "cfg": get_cfg(),
        },
        lambda x: {"model": "faster_rcnn", "model_state_dict": prefixed("module._orig_mod.", x)},
        lambda x: {key.replace("backbone.", "backbone._orig_mod."): x[key] for key in x},
        lambda x: {"net": {key: torch.nn.Parameter(x[key]) for key in x}, "seen": {1, 2}},
        lambda x: x | prefixed("ema.", {key: 2 * x[key] for key in x}),
    ],
)
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, _use_new_zipfile_serialization=False),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
    ],
)
def test_the_detector_is_found_in_any_wrapping(tmp_path, wrap, save):
    state = {"backbone.a": torch.rand(2), "roi_heads.box_predictor.cls_score.bias": torch.rand(3)}
    save(wrap(state), path := tmp_path / "model.pkl")
    torch.testing.assert_close(read_checkpoint(str(path))["model"], state)


def test_an_object_beside_the_weights_is_never_built(tmp_path):
    content = {"model": {"a": torch.ones(1)}, "hook": MakesAFolder(tmp_path / "made")}
    torch.save(content, tmp_path / "model.pth")
    assert list(read_checkpoint(str(tmp_path / "model.pth"))["model"]) == ["a"]
    assert not (tmp_path / "made").exists()


def test_a_whole_model_or_a_choice_of_models_is_refused(tmp_path):
    head = {"roi_heads.box_predictor.cls_score.bias": torch.ones(3)}
    for content, cause in [
        (torch.nn.Linear(1, 1), r"whole pickled .*Linear.*state_dict\(\)"),
        ({"teacher": head, "student": dict(head)}, r"under student\. and teacher\."),
    ]:
        torch.save(content, tmp_path / "model.pth")
        with pytest.raises(InputError, match=cause):
            read_checkpoint(str(tmp_path / "model.pth"))


def test_batch_norms_counter_need_not_fit():
    plain, frozen = torch.nn.BatchNorm2d(2), FrozenBatchNorm2d(2)
    plain.running_mean += 3
    load_strictly(frozen, plain.state_dict(), "plain")
    load_strictly(plain := torch.nn.BatchNorm2d(2), frozen.state_dict(), "frozen")
    assert plain.running_mean.tolist() == [3, 3]
