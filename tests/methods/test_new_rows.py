import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNOutputLayers

from ilod.methods.new_rows import solve_new_rows
from ilod.methods.survey import Examples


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
        solve_new_rows(student, predictor(1), examples, rehearsed, 0.3)
        shares.append([student(x)[0].softmax(1)[:, 1].mean() for x in (new, background, old)])
    assert all(own > 0.9 and other < 0.1 for own, other, _ in shares)
    assert shares[0][2] > 0.3 > 0.05 > shares[1][2]
    assert (student(new)[1][:, 4:] - new[:, 4:]).abs().mean() < 0.6 * new[:, 4:].abs().mean()
    assert not student.cls_score.weight[[0, 2]].any()
    assert not student.bbox_pred.weight[:4].any()
