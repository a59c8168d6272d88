import pickle
from copy import deepcopy
from itertools import product

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import GeneralizedRCNN, build_model

import tiny
from ilod import InputError
from ilod.config.keys import changed
from ilod.methods import Finetune
from ilod.modeling.network import ModelOutputs


def both_outputs(model):
    batch = model.collate(tiny.batch())
    return *model.runtime().outputs(batch), batch.boxes


@pytest.mark.parametrize("kind", ["c4", "fpn", "fpn18"])
def test_the_grown_student_starts_as_its_teacher(tmp_path, kind):
    student, teacher, boxes = both_outputs(tiny.student(tmp_path, kind))
    new, old = student.classify(boxes), teacher.classify(boxes)
    assert (new.logits.shape[-1], new.deltas.shape[-1]) == (6, 20)
    torch.testing.assert_close(new.logits[..., [0, 1, 2, 5]], old.logits)
    torch.testing.assert_close(new.deltas[..., :12], old.deltas)
    torch.testing.assert_close(student.objectness, teacher.objectness)


def test_the_weights_are_a_stock_models_and_the_teacher_is_out_of_reach(tmp_path):
    model = tiny.student(tmp_path).train()
    stock = GeneralizedRCNN(tiny.config(values={"MODEL.ROI_HEADS.NUM_CLASSES": 5}))
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert not any(module.training for module in model.teacher.modules())
    assert not any(weight.requires_grad for weight in model.teacher.parameters())
    assert model.double().teacher.pixel_mean.dtype == torch.float64


@pytest.mark.parametrize(
    ("values", "terms"),
    [
        ({"ILOD.METHOD": "finetune"}, []),
        ({"ILOD.METHOD": "ilod"}, ["roi"]),
        ({}, ["feature", "rpn", "roi"]),
        ({"ILOD.DISTILL.FEATURE_WEIGHT": 0.0}, ["rpn", "roi"]),
    ],
)
def test_each_method_has_its_terms(tmp_path, values, terms):
    losses = tiny.student(tmp_path, values=values)(tiny.batch())
    detection = ["loss_cls", "loss_box_reg", "loss_rpn_cls", "loss_rpn_loc"]
    assert list(losses) == detection + [f"loss_distill_{term}" for term in terms]


def test_without_a_detector_to_start_from_there_is_no_teacher():
    model = build_model(tiny.config())
    assert model.teacher is None
    assert type(model.method) is Finetune


@pytest.mark.parametrize(("freeze_at", "depth"), [(0, 0), (1, 1), (2, 2), (4, 4)])
def test_only_frozen_stages_are_shared(tmp_path, freeze_at, depth):
    model = tiny.student(tmp_path, values={"MODEL.BACKBONE.FREEZE_AT": freeze_at})
    assert model.runtime().shares_trunk
    assert model.runtime().student.backbone.depth == depth


@pytest.mark.parametrize("change", ["load", "load a part", "edit"])
def test_folding_and_sharing_follow_the_weights(tmp_path, change):
    model = tiny.student(tmp_path)
    _, teacher_before, _ = both_outputs(model)
    other = tiny.stock(tiny.config(values={"MODEL.ROI_HEADS.NUM_CLASSES": 5}), seed=1)
    if change == "load":
        model.load_state_dict(other.state_dict())
    elif change == "load a part":
        model.backbone.load_state_dict(other.backbone.state_dict())
    else:
        model.backbone.stem.conv1.norm.running_mean += 1
    student, teacher, _ = both_outputs(model)
    assert not model.runtime().shares_trunk
    torch.testing.assert_close(teacher.features, teacher_before.features)
    expected = model.backbone(model.preprocess_image(tiny.batch()).tensor)
    torch.testing.assert_close(student.features, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["c4", "fpn"])
@pytest.mark.parametrize(
    ("differs", "how"),
    [
        (None, None),
        *product(["backbone", "proposal_generator.rpn_head.conv"], ["trains", "edited"]),
    ],
)
def test_the_rpns_hidden_layer_runs_once_where_both_models_have_it_frozen(
    tmp_path, kind, differs, how
):
    model = tiny.student(tmp_path, kind)
    for part in model.backbone, model.proposal_generator:
        part.requires_grad_(False)
    model.proposal_generator.rpn_head.objectness_logits.bias.add_(1)  # As if it had been solved.
    if differs:
        *_, last = model.get_submodule(differs).parameters()
        last.requires_grad_() if how == "trains" else last.add_(0.1)
    assert model.runtime().shares_rpn_hidden == (differs is None)
    for outputs in model.runtime().outputs(model.collate(tiny.batch())):
        alone = ModelOutputs(outputs.network, outputs.batch, outputs.features)
        assert all(map(torch.equal, outputs.objectness, alone.objectness))
        assert all(map(torch.equal, outputs.deltas, alone.deltas))


def test_detection_follows_training(tmp_path):
    model, inputs = tiny.student(tmp_path), tiny.batch()
    before = model.eval()(inputs)[0]["instances"].scores
    sum(model.train()(inputs).values()).backward()
    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.01, fused=True).step()
    after = model.eval()(inputs)[0]["instances"].scores
    assert not torch.equal(before[:5], after[:5])
    assert torch.equal(after, deepcopy(model)(inputs)[0]["instances"].scores)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.RPN.BBOX_REG_LOSS_TYPE", "giou"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        ("MODEL.RESNETS.DEPTH", 18),
        ("ILOD.METHOD", "magic"),
        ("ILOD.PRECISION", "fp8"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=key):
        build_model(tiny.config(values={key: value}))


def test_a_teacher_with_more_classes_is_refused(tmp_path):
    with pytest.raises(InputError, match="has 3 classes, but the model is to have 2"):
        tiny.student(tmp_path, classes=2)


def test_a_head_that_detectron2s_checkpointer_would_drop_is_an_error(tmp_path):
    model = build_model(tiny.config(values={"MODEL.ROI_HEADS.NUM_CLASSES": 5}))
    with pytest.raises(InputError, match=r"MODEL\.WEIGHTS"):
        DetectionCheckpointer(model).load(tiny.checkpoint(tmp_path, tiny.config()))


def test_a_model_zoo_pickle_serves_as_teacher(tmp_path):
    state = tiny.stock(tiny.config()).state_dict()
    arrays = {key: value.numpy() for key, value in state.items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = arrays[
        "backbone.stem.conv1.weight"
    ]
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Zoo"}, 2))
    model = build_model(changed(tiny.config(), {"MODEL.WEIGHTS": str(tmp_path / "zoo.pkl")}))
    assert tiny.same_state(model.teacher.state_dict(), state)
