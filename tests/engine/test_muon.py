import torch

from ilod.engine.muon import Muon


def test_hidden_weights_move_equally_in_every_direction_and_others_as_under_adamw():
    torch.manual_seed(0)
    hidden, output, twin = (torch.nn.Parameter(torch.zeros(8, 4, 2, 2)) for _ in range(3))
    hidden.grad = output.grad = twin.grad = torch.randn(8, 4, 2, 2) * torch.arange(1, 9).view(
        8, 1, 1, 1
    )
    Muon([hidden, output], outputs={output}, lr=0.1).step()
    torch.optim.AdamW([twin], lr=0.1).step()
    assert torch.equal(output, twin)
    assert (hidden * hidden.grad).sum() < 0
    before, after = (torch.linalg.svdvals(x.flatten(1)) for x in (hidden.grad, hidden))
    assert before[0] / before[-1] > 8
    assert after[0] / after[-1] < 2
    assert 0.01 < hidden.square().mean().sqrt() < 0.03
