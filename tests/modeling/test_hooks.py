"""The model behaves as the modules that it wraps: hooks fire, and edits of weights take effect."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch.utils._pytree import tree_map

import architectures
import tiny
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update

COMMON = ["backbone", "proposal_generator", "proposal_generator.rpn_head", "roi_heads"]
COMMON += ["proposal_generator.anchor_generator", "roi_heads.box_predictor"]
MODULES = {
    "c4": [*COMMON, "backbone.res4", "backbone.stem.conv1", "roi_heads.pooler", "roi_heads.res5"],
    "fpn": [*COMMON, "backbone.bottom_up.res4", "roi_heads.box_pooler", "roi_heads.box_head"],
}


def stock_twin(model, kind):
    stock = GeneralizedRCNN(tiny.config(kind, {"MODEL.ROI_HEADS.NUM_CLASSES": 5})).eval()
    stock.load_state_dict(detector_state(model))
    return stock


def scores(model):
    with torch.no_grad():
        return model(tiny.batch())[0]["instances"].scores


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", MODULES)
def test_each_hook_fires_and_changes_no_result(tmp_path, kind, training):
    model = tiny.student(tmp_path, kind).train(training)

    def run():
        torch.manual_seed(0)
        return model(tiny.batch()) if training else scores(model)

    expected = run()
    for name in MODULES[kind]:
        calls = []
        with model.get_submodule(name).register_forward_hook(lambda *x, y=calls: y.append(x[2])):
            torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-3)
        assert calls, name
    assert model.runtime().hooked is False


def test_hooks_see_what_they_see_in_detectron2(tmp_path):
    model, seen = tiny.student(tmp_path, "fpn").eval(), []
    for owner in model, stock_twin(model, "fpn"):
        seen.append(own := {})
        for name in "backbone", "roi_heads.box_pooler":
            hook = owner.get_submodule(name).register_forward_hook
            hook(lambda _, __, output, own=own, name=name: own.update({name: output}))
        scores(owner)
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


def test_grad_cam_gets_its_gradient(tmp_path):
    model, gradients = tiny.student(tmp_path).eval(), []
    for owner in model, stock_twin(model, "c4"):
        owner.backbone.res4.register_forward_hook(lambda _, __, y: gradients.append(y))
        best = owner(tiny.batch())[0]["instances"].scores[0]
        gradients[-1] = torch.autograd.grad(best, gradients[-1])[0]
    assert gradients[0].abs().max() > 0
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-2)


def test_what_a_hook_returns_takes_effect_in_training(tmp_path):
    model = tiny.student(tmp_path)
    model.backbone.register_forward_hook(lambda _, __, y: tree_map(torch.zeros_like, y))
    model.proposal_generator.register_forward_hook(lambda _, __, y: ([x[:1] for x in y[0]], y[1]))
    model.roi_heads.register_forward_hook(lambda _, x, y: (y[0], y[1] | {"count": len(x[2][0])}))
    losses = model(tiny.batch())
    assert losses["count"] == 1
    assert losses["loss_distill_feature"] > 0.01  # The teacher's features are untouched.


def scale_all(model):
    for weight in model.parameters():
        weight.data.mul_(0.98)


def change_one_value(model):
    model.backbone.stem.conv1.weight.data[1, 2, 0, 1] += 3


def change_a_statistic(model):
    model.backbone.stem.conv1.norm.running_var.data.add_(0.5)


def assign_other_memory(model):
    weight = model.backbone.res2[0].conv1.weight
    weight.data = torch.from_numpy(weight.detach().numpy() * 2)
    scores(model)
    weight.data.mul_(2)


def replace_a_module(model):
    shape = model.roi_heads.box_predictor.cls_score.in_features
    cfg = tiny.config("c4", {"MODEL.ROI_HEADS.NUM_CLASSES": 5})
    model.roi_heads.box_predictor = FastRCNNOutputLayers(cfg, shape).eval()


@pytest.mark.parametrize(
    "edit", [scale_all, change_one_value, change_a_statistic, assign_other_memory, replace_a_module]
)
def test_detections_follow_edited_weights(tmp_path, edit):
    model = tiny.student(tmp_path).eval()
    before = scores(model)
    edit(model)
    torch.testing.assert_close(scores(model), scores(stock_twin(model, "c4")), atol=1e-4, rtol=0)
    assert not torch.equal(scores(model), before)


def test_training_follows_a_frozen_weight_that_was_edited_before_an_evaluation(tmp_path):
    model = tiny.student(tmp_path)
    assert model(tiny.batch())["loss_distill_feature"] < 1e-5
    change_a_statistic(model)
    scores(model.eval())
    assert model.train()(tiny.batch())["loss_distill_feature"] > 1e-3


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_nothing_is_folded_again_while_nothing_changes(tmp_path, name):
    model = architectures.student(tmp_path, name)
    update = Update(model, build_optimizer(tiny.config(), model), 1.0)
    for run, training in (update, True), (model, False):
        runtime = model.train(training).runtime()
        run(architectures.inputs())
        assert model.runtime() is runtime
