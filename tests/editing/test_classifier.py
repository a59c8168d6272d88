import pytest
import torch
import torch.nn.functional as F

from ilod.editing.classifier import fit_classifier, invented_margins

# The margins on regions of a cat, a dog and a car. On a cat, "dog" is well above the background.
TYPICAL = torch.tensor([[7.0, 2, -6], [1, 6, -6], [-6, -6, 6], [-6, -6, -6]])
ROWS = torch.eye(4)  # The features are the margins, and the background's logit is 0.
ROWS[3, 3] = 0


def scores(rows):
    return (F.pad(TYPICAL, (0, 1), value=1) @ rows.T).softmax(1)[:, :-1]


@pytest.fixture(scope="module")
def margins():
    return TYPICAL.repeat(100, 1) + torch.randn(400, 3, generator=torch.Generator().manual_seed(0))


def test_a_removed_class_does_not_become_its_look_alike(margins):
    assert scores(ROWS[1:])[0, 0] > 0.85  # Deleting the row would call a cat a dog.
    edited = fit_classifier(ROWS, margins, [[1], [2]])
    torch.testing.assert_close(scores(edited), scores(ROWS)[:, 1:], atol=0.1, rtol=0)
    torch.testing.assert_close(edited[1:], ROWS[2:], atol=0.02, rtol=0)


def test_a_merged_class_detects_both_members(margins):
    assert scores(torch.stack([ROWS[[0, 2]].mean(0), ROWS[1], ROWS[3]]))[2, 0] < 0.6
    edited, original = scores(fit_classifier(ROWS, margins, [[0, 2], [1]])), scores(ROWS)
    wanted = torch.stack([original[:, 0] + original[:, 2], original[:, 1]], 1)
    torch.testing.assert_close(edited, wanted, atol=0.1, rtol=0)


def test_invented_regions_favour_their_class_and_then_its_look_alike():
    weight = torch.tensor([[1.0, 0.8, 0, 0], [0.8, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0] * 4])
    margins = invented_margins(weight, torch.zeros(500, dtype=int), torch.Generator())
    own, alike, *others = margins.mean(0).tolist()
    assert own > alike > max(others) + 3
