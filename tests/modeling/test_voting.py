import torch

from ilod.modeling.voting import VotingOutputLayers


def test_a_box_moves_to_the_mean_of_its_neighbours_by_their_scores_for_its_class():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 14], [0, 0, 10, 30]])
    scores = torch.tensor([[0.6, 0.0], [0.2, 0.5], [0.9, 0.0]]) ** (2 / 3)
    found = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 14], [0, 0, 0, 0]])
    moved = VotingOutputLayers.vote(found, torch.tensor([0, 1, -1]), boxes, scores)
    # The third region is too far off to vote, and the third detection is padding.
    torch.testing.assert_close(moved[:, 3], torch.tensor([11.0, 14, 0]))
