import pytest
import torch

import tiny
from ilod.methods.region_cache import RegionCache
from ilod.methods.survey import Examples
from ilod.modeling.boxes import encode, take
from ilod.modeling.iteration import Iteration
from ilod.modeling.sampling import sample


def test_a_full_cache_is_an_even_sample_of_all_that_it_was_offered():
    torch.manual_seed(0)
    # Channels of very different sizes, one of them empty.
    pooled = torch.randn(4000, 4, 2, 2) * torch.tensor([0, 1e-3, 1, 1e3]).view(4, 1, 1)
    cache = RegionCache(1000 * 16)
    for part in pooled[:0], *pooled.split(300):
        cache.offer(part)
    found, numbers = cache.draw(20_000)
    kept = numbers.unique()
    assert len(cache) == len(kept) == 1000
    assert ((kept // 1000).bincount() - 250).abs().max() < 50
    assert ((found - pooled[numbers]).abs() <= pooled[numbers].abs().amax((2, 3), True) / 250).all()


def test_a_cache_that_is_not_full_draws_only_what_it_holds():
    cache = RegionCache(2**20)
    assert not cache
    cache.offer(torch.ones(3, 4, 2, 2))
    found, numbers = cache.draw(200)
    assert numbers.unique().tolist() == [0, 1, 2]
    assert torch.allclose(found, torch.ones(()))


@pytest.mark.parametrize(("kind", "is_agnostic"), [("c4", False), ("fpn", False), ("fpn", True)])
def test_cached_regions_have_the_losses_of_the_same_regions_in_a_batch(tmp_path, kind, is_agnostic):
    values = {"ILOD.METHOD": "completion", "ILOD.DISTILL.EMBEDDING_WEIGHT": 3.0}
    values |= {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": is_agnostic}
    model = tiny.student(tmp_path, kind, values | {"MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 0.5})
    for weight in model.roi_heads.parameters():
        weight.detach().mul_(1.1)
    batch = model.collate(tiny.batch())
    student, teacher = model.runtime().outputs(batch)
    iteration = Iteration(student, teacher, batch.targets, sample(student, batch.targets))
    wanted, regions = model.method.box_losses(iteration), iteration.samples.regions

    head = teacher.network.box_heads[0]
    deltas = encode(
        regions.boxes, take(batch.boxes, regions.target), head.predictor.box2box_transform
    )
    complete = batch.complete[:, None].expand(-1, regions.iou.shape[1], -1)
    columns = (
        teacher.classify(regions.boxes).embedding,
        regions.iou,
        iteration.labels,
        deltas,
        complete,
    )
    examples = Examples(*(x[regions.valid] for x in columns))
    pooled = head.pool(teacher.features, regions.boxes)[regions.valid.flatten()]
    found = model.method.cached_losses(iteration, pooled, examples)
    assert found.keys() == wanted.keys()
    for name, loss in wanted.items():
        assert loss > 0
        assert found[name].item() == pytest.approx(loss.item(), rel=1e-4)
