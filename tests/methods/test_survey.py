import pytest
import torch
from detectron2.structures import Boxes, Instances

import tiny
from ilod.methods.prototypes import classify_prototypes
from ilod.methods.region_cache import RegionCache
from ilod.methods.survey import Survey
from ilod.modeling.boxes import decode, pairwise_iou

COMPLETION = {"ILOD.METHOD": "completion"}


@pytest.mark.parametrize("kind", ["c4", "fpn"])
def test_the_cells_are_those_that_the_rpn_reads(tmp_path, kind):
    model, inputs = (
        tiny.student(tmp_path, kind, COMPLETION),
        tiny.batch(sizes=[(96, 128)], counts=[3]),
    )
    cells, teacher = (
        Survey(model, [inputs]).cells,
        model.runtime().outputs(model.collate(inputs))[1],
    )
    rpn = model.teacher.proposal_generator
    logits = rpn.rpn_head.objectness_logits(cells.hidden.float()[..., None, None])[..., 0, 0]
    assert cells.positive.any() and not (cells.positive & cells.negative).any()
    # An anchor is known by its logit, and its deltas must lead from it to an object.
    gaps, index = (logits[cells.near][:, None] - torch.cat(teacher.objectness, 1)).abs().min(1)
    moved = decode(
        torch.cat(teacher.anchors)[index], cells.deltas[cells.near], rpn.box2box_transform
    )
    assert gaps.max() < 1e-5
    assert pairwise_iou(moved[None], teacher.batch.boxes).amax(2).min() > 0.999


def test_a_small_object_gets_its_cells_among_many_of_another_class(tmp_path):
    model, (item,) = tiny.student(tmp_path, "c4", COMPLETION), tiny.batch([(640, 640)], [0])
    corners = torch.cartesian_prod(*2 * [torch.arange(64.0, 576, 64)])
    boxes = torch.cat([torch.tensor([[8.0, 8, 24, 24]]), torch.cat([corners, corners + 64], 1)])
    classes = torch.tensor([3] + [4] * len(corners))
    item["instances"] = Instances((640, 640), gt_boxes=Boxes(boxes), gt_classes=classes)
    # Only the small object has positives among the three smallest anchors.
    assert all(Survey(model, [[item]]).cells.positive[:, :3].any() for _ in range(3))


@pytest.mark.parametrize(
    ("kind", "values", "side"),
    [
        ("c4", {"MODEL.RESNETS.STRIDE_IN_1X1": False}, 7),
        ("c4", {"MODEL.RESNETS.STRIDE_IN_1X1": True}, 4),
        (
            "c4",
            {"MODEL.RESNETS.STRIDE_IN_1X1": True, "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 14},
            7,
        ),
        ("fpn", {}, 7),
    ],
)
def test_a_cached_region_gives_the_embedding_of_its_example(tmp_path, kind, values, side):
    values = COMPLETION | {"MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7} | values
    model, cache = tiny.student(tmp_path, kind, values), RegionCache(100_000)
    examples = Survey(model, [tiny.batch(seed=i) for i in range(3)], cache).examples
    pooled, numbers = cache.draw(40)
    wanted = examples.embedding[numbers]
    found = classify_prototypes(model.runtime().teacher, pooled).embedding
    assert pooled.shape[-1] == side and len(cache) < cache.offered == len(examples.iou)
    assert ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 0.01
