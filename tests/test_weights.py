import os
import pickle

import pytest
import torch
import torchvision
from detectron2.modeling import build_model
from safetensors.torch import save_file

import tiny
from ilod import InputError
from ilod.config_files import SHIPPED, load_config
from ilod.weights import read_checkpoint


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
