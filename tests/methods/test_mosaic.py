import pytest
import torch
from torchvision.ops import roi_align

import tiny
from ilod.methods.mosaic import Mosaic
from ilod.methods.prototypes import collect_prototypes
from ilod.methods.rehearsal import Rehearsal
from ilod.modeling.boxes import enlarge


@pytest.fixture(params=[False, True], ids=["fast", "hooked"])
def model(request, tmp_path):
    model = tiny.student(tmp_path, "vit", {"ILOD.METHOD": "completion"})
    if request.param:
        model.backbone.project.register_forward_hook(lambda *_: None)
    return model


def test_prototypes_are_averages_of_the_trunks_features(model):
    inputs = tiny.batch(sizes=[(96, 128)] * 2, counts=(2, 1), classes=(4, 5))
    found = collect_prototypes(model, [inputs], None)
    maps = model.backbone.trunk(model.preprocess_image(inputs).tensor)
    boxes = [enlarge(item["instances"].gt_boxes.tensor, 1.3) for item in inputs]
    patches = roi_align(torch.cat([*maps.values()], 1), boxes, 8, 1 / 16, 2, aligned=True)
    torch.testing.assert_close(found.means[0].float(), patches.mean(0), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("count", [3, 8])
def test_each_box_of_a_mosaic_lies_on_its_own_patch(model, count):
    network = model.runtime().student
    channels = sum(shape.channels for shape in model.backbone.trunk.output_shape().values())
    mosaic = Mosaic(torch.arange(float(count)).view(-1, 1, 1, 1).expand(-1, channels, 8, 8))
    regions = mosaic.features(network)["regions"][:, -1:]  # A channel of the trunk itself.
    seen = roi_align(regions, list(mosaic.boxes(network)), 1, 1 / 16, 2, aligned=True)
    torch.testing.assert_close(seen.flatten(), torch.arange(float(count)))


def test_rehearsal_pulls_the_neck_and_the_rpn_back_to_the_teacher(model):
    prototypes = collect_prototypes(model, [tiny.batch(classes=(4, 5))], None)
    model.method.rehearsal = Rehearsal(prototypes)
    for layer in model.backbone.upsample, model.proposal_generator.rpn_head.predictors[1]:
        layer.bias.data += 0.5
    inputs = tiny.batch()
    model(inputs)["loss_rehearsal"].backward()
    assert (model.backbone.upsample.bias.grad > 0).float().mean() > 0.8
    assert (model.proposal_generator.rpn_head.predictors[1].bias.grad > 0).all()
    assert model.roi_heads.box_predictor.cls_score.bias.grad[4] > 0  # A new class is held down.
    if not model.runtime().hooked:
        with tiny.Syncs() as syncs:
            model(inputs)
        assert syncs.found == []
