"""The frozen trunk, which teacher and student share and a cache can replace."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone

import tiny
from architectures import FLAT
from gpu_runs import CUDA, batches, train
from ilod import SplitBackbone
from simulated_gpu import SimulatedGPU


class Trunk(Backbone):
    calls = 0

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 24, 16, 16).requires_grad_(False)

    def forward(self, x):
        Trunk.calls += 1
        return {"patches": self.conv(x)}

    def output_shape(self):
        return {"patches": ShapeSpec(channels=24, stride=16)}


@BACKBONE_REGISTRY.register()
class Split(SplitBackbone):
    capturable = True
    size_divisibility = 16

    @classmethod
    def add_config(cls, cfg):
        cfg.MODEL.SPLIT_WIDTH = 8

    def __init__(self, cfg, input_shape):
        super().__init__()
        self.trunk, self.neck = Trunk(), torch.nn.Conv2d(24, cfg.MODEL.SPLIT_WIDTH, 1)

    def forward_from_trunk(self, features):
        return {"res4": self.neck(features["patches"]).tanh()}

    def output_shape(self):
        return {"res4": ShapeSpec(channels=self.neck.out_channels, stride=16)}


SPLIT = FLAT | {"MODEL.BACKBONE.NAME": "Split"}


def test_a_declared_trunk_runs_once_for_both_models(tmp_path, monkeypatch):
    model = tiny.student(tmp_path, "c4", SPLIT)
    monkeypatch.setattr(Trunk, "calls", 0)
    assert model(tiny.batch())["loss_distill_feature"] == 0
    assert Trunk.calls == 1
    model.teacher.backbone.trunk.conv.weight.data.neg_()
    assert model(tiny.batch())["loss_distill_feature"] > 0
    assert Trunk.calls == 3


@pytest.mark.parametrize(("kind", "values"), [("c4", SPLIT), ("c4", {}), ("fpn", {})])
def test_stored_trunk_features_stand_in_for_the_images(tmp_path, kind, values):
    model, inputs = tiny.student(tmp_path, kind, values), tiny.batch([(96, 128)] * 2)
    features = model.runtime().student.trunk_features(model.collate(inputs))
    cached = [
        {"instances": item["instances"], "image_size": (96, 128)}
        | {"trunk_features": {name: x[row] for name, x in features.items()}}
        for row, item in enumerate(inputs)
    ]
    results = []
    for items in inputs, cached:
        torch.manual_seed(0)
        results.append((model.train()(items), model.eval()(items)[1]["instances"].scores))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.simulated_gpu
def test_a_module_of_any_package_is_captured_if_it_asks(tmp_path):
    with SimulatedGPU() as gpu:
        train(tiny.student(tmp_path, "c4", SPLIT | CUDA), batches(3))
    assert (gpu.captures, gpu.violations) == (1, [])


def test_a_batch_knows_its_images_and_their_complete_classes(tmp_path):
    first, second = tiny.batch()
    first |= {"identity": "00000000000000ff" * 2, "complete_classes": [0, 4]}
    batch = tiny.student(tmp_path).collate([first, second])
    assert batch.identities.tolist() == [15, -1]
    assert batch.complete.int().tolist() == [[1, 0, 0, 0, 1], [0, 0, 0, 1, 1]]
