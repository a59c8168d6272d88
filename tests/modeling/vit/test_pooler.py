import torch
from torchvision.ops import roi_align

from ilod.modeling.boxes import enlarge
from ilod.modeling.vit.pooler import WhatWherePooler


def test_it_pools_as_roi_align_does():
    features = torch.randn(2, 4 + 6, 7, 9, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor(
        [[[3.0, 5, 70, 60], [100, 80, 144, 112]], [[0, 0, 144, 112], [9, 9, 12, 13]]]
    )
    pooled = WhatWherePooler(16, 4, 3).pool(features, boxes).flatten(1)
    mean = roi_align(features[:, 4:], list(boxes), 1, 1 / 16, 10, aligned=True)
    grid = roi_align(features[:, :4], list(enlarge(boxes, 1.4)), 3, 1 / 16, 2, aligned=True)
    expected = torch.cat([mean.flatten(1), grid.permute(0, 3, 2, 1).flatten(1)], 1)
    torch.testing.assert_close(pooled, expected, atol=1e-5, rtol=0)
