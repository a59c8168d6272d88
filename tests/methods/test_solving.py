import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers

from ilod.methods.solving import solve_predictor, solve_rpn
from ilod.methods.survey import Cells, Examples


def predictor(classes):
    transform = Box2BoxTransform((1, 1, 1, 1))
    layers = FastRCNNOutputLayers(ShapeSpec(8), box2box_transform=transform, num_classes=classes)
    for weight in layers.parameters():
        weight.detach().zero_()
    return layers


def test_the_new_rows_fit_their_labels_and_spare_what_is_rehearsed():
    torch.manual_seed(0)
    # The new class and the rehearsed old one share channel 0, and each has one of its own.
    centres = torch.tensor([[3.0, 3, 0], [0, 0, 0], [3, 0, 3]])
    new, background, old = (
        torch.randn(3, 2000, 8) / 2 + torch.nn.functional.pad(centres, (0, 5))[:, None]
    )
    is_new = torch.arange(4000) < 2000
    embedding = torch.cat([new, background])
    complete = torch.tensor([False, True]).expand(4000, 2)
    examples = Examples(embedding, is_new.float(), 2 - is_new.long(), embedding[:, 4:], complete)

    shares = []
    for rehearsed in old[:0], old:
        student = predictor(2)
        solve_predictor(student, predictor(1), examples, rehearsed, 0.3)
        shares.append([student(x)[0].softmax(1)[:, 1].mean() for x in (new, background, old)])
    assert all(own > 0.9 and other < 0.1 for own, other, _ in shares)
    assert shares[0][2] > 0.3 > 0.05 > shares[1][2]
    assert (student(new)[1][:, 4:] - new[:, 4:]).abs().mean() < 0.6 * new[:, 4:].abs().mean()
    assert not student.cls_score.weight[[0, 2]].any()
    assert not student.bbox_pred.weight[:4].any()


def test_a_relabelled_class_loses_the_objects_that_are_labelled_as_another():
    torch.manual_seed(0)
    cats, dogs = torch.randn(2, 2000, 8) / 2 + 3 * torch.eye(8)[:2, None]
    is_dog, complete = torch.arange(4000) >= 2000, torch.ones(4000, 2, dtype=torch.bool)
    embedding = torch.cat([cats, dogs])
    examples = Examples(embedding, torch.ones(4000), is_dog.long(), embedding[:, 4:], complete)
    student, teacher = predictor(2), predictor(2)
    for layers in student, teacher:
        layers.cls_score.bias.detach()[1] = 3  # Everything is a dog.
    solve_predictor(student, teacher, examples, embedding[:0], 0.3)
    assert student(cats)[0].softmax(1)[:, 1].mean() > 0.85
    solve_predictor(student, teacher, examples, embedding[:0], 0.3, relabelled={0, 1})
    assert student(cats)[0].softmax(1)[:, 1].mean() < 0.1
    assert student(dogs)[0].softmax(1)[:, 1].mean() > 0.85
    assert not student.bbox_pred.weight.any()


def test_the_rpn_learns_to_propose_labelled_objects_and_answers_elsewhere_as_before():
    torch.manual_seed(0)
    # Cells of new objects, of old ones and of background. The first two share channel 3.
    centres = 3 * torch.eye(8)[:3] + 3 * torch.tensor([[1], [1], [0]]) * torch.eye(8)[3]
    hidden = (torch.randn(3, 8000, 8) / 4 + centres[:, None]).flatten(0, 1)
    head = StandardRPNHead(in_channels=8, num_anchors=2)
    head.objectness_logits.weight.detach()[:, :, 0, 0] = 2 * torch.eye(8)[1]
    head.objectness_logits.bias.detach()[:] = -4
    positive = (torch.arange(24000) < 8000)[:, None] & torch.tensor([True, False])
    wanted = torch.tensor([0.5, 0, -1, 0]).expand(24000, 2, 4)

    def outputs():
        maps = hidden[..., None, None]
        scores, deltas = head.objectness_logits(maps).sigmoid(), head.anchor_deltas(maps)
        return scores.detach().view(-1, 2), deltas.detach().view(-1, 2, 4)

    old_scores, old_deltas = outputs()
    solve_rpn(head, Cells(hidden, positive, ~positive, positive, wanted))
    scores, deltas = outputs()
    assert old_scores[positive].mean() < 0.05 < 0.9 < scores[positive].mean()
    assert (scores - old_scores)[~positive].abs().mean() < 0.02
    assert (deltas - wanted)[positive].mean(0).abs().max() < 0.15
    assert (deltas - old_deltas)[8000:16000].mean(0).abs().max() < 0.1
