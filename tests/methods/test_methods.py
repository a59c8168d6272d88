import math

import pytest
import torch

import tiny
from ilod import losses
from ilod.engine.solver import build_optimizer
from ilod.modeling.batch import PADDING, Targets
from ilod.modeling.iteration import Iteration
from ilod.modeling.network import PaddedDetections, Regions
from ilod.modeling.sampling import sample

COMPLETION = {"ILOD.METHOD": "completion"}


def test_teacher_cross_entropy_worked_by_hand():
    student = torch.tensor([0.2, 0.3, 0.5]).log()  # An old class, a new one, and background.
    found = losses.teacher_cross_entropy(torch.tensor([0.75, 0.25]).log(), student)
    assert found == pytest.approx(-0.75 * math.log(0.2) - 0.25 * math.log(0.5))


def test_box_and_embedding_terms_worked_by_hand():
    logits, deltas = torch.tensor([0.5, 0.25, 0.25]).log(), torch.tensor([1.0] * 4 + [-2.0] * 4)
    assert losses.weighted_box_distillation(logits, deltas, torch.zeros(12)) == pytest.approx(2 + 2)
    assert losses.embedding_distillation(torch.tensor([3.0, 4]), torch.tensor([3.0, 3])) == 1 / 25


@pytest.mark.parametrize("agnostic", [False, True])
def test_completion_starts_with_the_teachers_detections(tmp_path, agnostic):
    values = COMPLETION | {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": agnostic}
    model = tiny.student(tmp_path, "fpn", values)
    batch = model.collate(tiny.batch())
    new, old = (x.classify(batch.boxes) for x in model.runtime().outputs(batch))
    torch.testing.assert_close(
        new.logits.softmax(-1)[..., [0, 1, 2, 5]], old.logits.softmax(-1), atol=0.02, rtol=0
    )
    assert torch.equal(new.deltas[..., : old.deltas.shape[-1]], old.deltas)


def test_the_teachers_detections_complete_the_labels(tmp_path, monkeypatch):
    model = tiny.student(tmp_path, values=COMPLETION)
    _, teacher = model.runtime().outputs(model.collate(tiny.batch()))
    boxes = torch.tensor([[[0.0, 0, 30, 29], [40, 0, 70, 30], [80, 0, 80, 30], [0, 0, 0, 0]]])
    found = PaddedDetections(boxes, torch.ones(1, 4), torch.tensor([[0, 1, 2, PADDING]]))
    monkeypatch.setattr(teacher, "detect", lambda *_: found)
    labelled = Targets(torch.tensor([[[0.0, 0, 30, 30]]]), torch.tensor([[4]]))
    # The first is the labelled object under an old name, and the third is empty.
    assert model.method.targets(labelled, teacher).classes.tolist() == [
        [4, PADDING, 1, PADDING, PADDING]
    ]
    teacher.batch.complete[:, 1] = True  # Then the second would have had a label.
    assert model.method.targets(labelled, teacher).classes.tolist() == [[4, *[PADDING] * 4]]


@pytest.mark.parametrize(("method", "forgets"), [("finetune", True), ("completion", False)])
def test_unlabelled_regions_are_not_pushed_to_background(tmp_path, method, forgets):
    model = tiny.student(tmp_path, "fpn", {"ILOD.METHOD": method})
    model(tiny.batch(counts=(0, 0)))["loss_cls"].backward()
    assert (model.roi_heads.box_predictor.cls_score.bias.grad[-1] < -0.1) == forgets


def test_a_label_of_a_known_class_is_a_real_label(tmp_path):
    model = tiny.student(tmp_path, "fpn", COMPLETION)
    batch = model.collate(tiny.batch(classes=(1, 2)))
    student, teacher = model.runtime().outputs(batch)
    samples = sample(student, model.method.targets(batch.targets, teacher))
    found = model.losses(batch, samples)
    found["loss_cls"].backward()
    assert found["loss_box_reg"] > 0
    assert model.roi_heads.box_predictor.cls_score.bias.grad.argmin() == 1


@pytest.mark.parametrize(("classes", "weight"), [(4, 1), (5, 1), (8, 0.5), (13, 0.1)])
def test_mmas_weight_follows_the_number_of_new_classes(tmp_path, classes, weight):
    model = tiny.student(tmp_path, values={"ILOD.METHOD": "mma"}, classes=classes)
    assert model.method.roi_weight == weight
    assert "loss_distill_feature" not in model(tiny.batch(classes=(3, 4)))


def test_adamws_rate_follows_the_size_of_the_resnets_weights(tmp_path):
    model = tiny.student(tmp_path, "fpn")
    for name, weight in model.named_parameters():
        if ".res" in name:
            torch.nn.init.constant_(weight, 0.024)
    values = {"ILOD.SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 1.0}
    groups = build_optimizer(tiny.config(values=values), model).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    heads, resnet = model.roi_heads, model.backbone.bottom_up
    layers = resnet.res4[0].shortcut, model.backbone.fpn_output2, heads.box_predictor.cls_score
    assert [rates[layer.weight] for layer in layers] == [0.1, 1, 1]


def test_labels_overrule_the_teacher_and_a_partial_class_is_left_untaught():
    teacher, student = (
        torch.tensor([0.5, 0.25, 0.25]).log(),
        torch.tensor([0.1, 0.2, 0.3, 0.4]).log(),
    )

    def loss(*complete):  # Two old classes, and a new one.
        return losses.teacher_cross_entropy(teacher, student, torch.tensor(complete).bool())

    assert loss(0, 0, 1) == pytest.approx(losses.teacher_cross_entropy(teacher, student))
    assert loss(1, 0, 1) == pytest.approx(-0.25 * math.log(0.2) - 0.75 * math.log(0.4))
    assert loss(1, 1, 1) == pytest.approx(-math.log(0.4))
    assert loss(1, 1, 0) == pytest.approx(-math.log(0.3 + 0.4))


def test_a_labelled_box_keeps_its_regions_from_a_teachers_box_that_fits_them_better(tmp_path):
    model = tiny.student(tmp_path, values=COMPLETION)
    (item,) = tiny.batch(sizes=[(96, 128)], counts=[1], classes=(4, 5))
    item["instances"].gt_boxes.tensor[:] = torch.tensor([0.0, 0, 40, 40])
    student, teacher = model.runtime().outputs(batch := model.collate([item]))
    # These overlap the labelled box by 0.55, 0.35 and 0.2, and the teacher has found each.
    boxes = torch.tensor([[[0.0, 0, 40, 22], [0, 0, 40, 14], [0, 0, 40, 8]]])
    student.training_proposals = Regions(boxes, torch.ones(1, 3, dtype=torch.bool))
    targets = Targets(torch.cat([batch.boxes, boxes], 1), torch.tensor([[4, 0, 0, 0]]))
    model.roi_heads.positive_fraction = 1.0
    iteration = Iteration(student, teacher, targets, sample(student, targets))
    found = model.method.box_losses(iteration)

    heights, logits = iteration.samples.regions.boxes[..., 3], iteration.predictions.logits
    old = teacher.classify(iteration.samples.regions.boxes).logits
    wanted = -logits.log_softmax(-1).gather(2, torch.where(heights > 20, 4, 5)[..., None])[..., 0]
    wanted = torch.where(heights > 10, wanted, losses.teacher_cross_entropy(old, logits))
    assert sorted(heights[0].tolist()) == [8, 8, 14, 14, 22, 22, 40]
    torch.testing.assert_close(found["loss_cls"], wanted.mean())
