import pytest
import torch

import tiny
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.methods.prototypes import classify_prototypes, collect_prototypes
from ilod.methods.rehearsal import Rehearsal
from ilod.methods.survey import Survey
from ilod.methods.synthesis import synthesize

COMPLETION = {"ILOD.METHOD": "completion"}


def batches(classes=(3, 5), count=4, **fields):
    return [
        [
            x | {"image_id": (seed, i)} | fields
            for i, x in enumerate(tiny.batch(classes=classes, seed=seed))
        ]
        for seed in range(count)
    ]


def adapted(model, prototypes, inputs):
    rehearsal = Rehearsal(prototypes)
    rehearsal.adapt(Survey(model, inputs), model.runtime().teacher)
    return rehearsal


@pytest.mark.parametrize("kind", ["c4", "fpn", "vit"])
def test_synthesis_makes_the_teacher_surer_of_each_class(tmp_path, kind):
    model = tiny.student(tmp_path, kind, COMPLETION)
    survey, teacher = Survey(model, batches()), model.runtime().teacher
    objects = torch.stack(survey.labelled[3] + survey.labelled[4])

    def classify(points):
        return classify_prototypes(teacher, points).logits

    made = synthesize(classify, [0, 2], objects, torch.stack(survey.others))
    assert made.classes.unique().tolist() == [0, 2]
    before = classify(objects.float().mean(0, keepdim=True)).log_softmax(1)[0, made.classes]
    after = classify(made.means).log_softmax(1).gather(1, made.classes[:, None])[:, 0]
    assert (after > before).all()


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"complete_classes": [1]}, [0, 2]),
        ({"complete_classes": []}, [0, 1, 2]),
        ({"complete_classes": [1], "replayed": True}, [0, 1, 2]),
    ],
    ids=["complete", "partial", "replayed"],
)
def test_new_labels_of_an_old_class_replace_its_prototypes(tmp_path, fields, kept):
    model = tiny.student(tmp_path, "fpn", COMPLETION)
    stored = collect_prototypes(model, batches((0, 3), count=6), None)
    rehearsal = adapted(model, stored, batches((1, 2), **fields))
    assert rehearsal.kept.classes.unique().tolist() == kept
    assert torch.equal(rehearsal.means, rehearsal.kept.means)


def test_a_stock_checkpoint_keeps_what_it_finds_and_not_what_it_makes_up(tmp_path):
    model = tiny.student(tmp_path, "fpn", COMPLETION)
    model.teacher.roi_heads.box_predictor.cls_score.bias[1] = 50  # It sees class 1 everywhere.
    inputs = [
        [x | {"image_id": i} for x in tiny.batch(counts=(0, 1), seed=i)[:1]] for i in range(3)
    ]
    rehearsal = adapted(model, None, inputs)
    assert rehearsal.kept.classes.tolist() == [1]
    assert len(rehearsal.means) == 1 + 3 * 4
    assert adapted(model, None, inputs[:1] * 3).kept is None  # That is one object, three times.
    denied = [[x | {"complete_classes": [1]} for x in batch] for batch in inputs]
    assert adapted(model, None, denied).kept is None

    model.method.rehearsal = rehearsal
    update, batch = Update(model, build_optimizer(tiny.config(), model)), tiny.batch(counts=(2, 0))
    with tiny.Syncs() as syncs:
        scalars = update(batch)
    assert syncs.found == []
    assert "loss_rehearsal" in scalars.names
    assert scalars.values.isfinite().all()
