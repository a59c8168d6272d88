"""An RPN that learns from every anchor, and scores a proposal by how well it is expected to fit.

The loss is that of Generalized Focal Loss (Li et al., 2020), and the assignment follows TOOD's
(Feng et al., 2021). Shapes: N images, A anchors of all levels, G slots for ground-truth boxes,
M candidates of a box.
"""

import torch
import torch.nn.functional as F
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .batch import CROWD, PADDING, Targets
from .boxes import area, decode, iou_and_giou, take

__all__ = ["DenseRPN"]

_CANDIDATES = 24  # The anchors nearest to a box's centre ...
_POSITIVES = 9  # ... of which the ones that predict it best are trained on it.
_CENTRALITY = 1.5  # How strongly that choice prefers anchors near the centre.
_LOWEST_TARGET = 0.1  # For a positive's objectness, while its box is still poor.


@PROPOSAL_GENERATOR_REGISTRY.register()
class DenseRPN(RPN):
    """Detects as Detectron2's RPN does, but needs only one square anchor in each cell.

    A positive anchor's objectness is trained towards the IoU of the box that it predicts. Nothing
    is sampled, so it has no use for IoU thresholds, a batch size or a positive fraction.
    """

    def batched_losses(
        self,
        anchors: list[Tensor],
        logits: Tensor,
        deltas: Tensor,
        targets: Targets,
        valid: Tensor,
        teacher: tuple[Tensor, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Return the weighted "loss_rpn_cls" and "loss_rpn_loc".

        Args:
            anchors: each level's (A', 4) anchors.
            logits, deltas: the (N, A) objectness logits and the (N, A, 4) box deltas.
            targets: the boxes to learn.
            valid: (N, A) flags, which are False on the padding.
            teacher: logits and deltas for the anchors that match no box, which are otherwise
                background.
        """
        every = torch.cat(anchors)

        def overlaps(indices: Tensor) -> tuple[Tensor, Tensor]:
            own = take(deltas, indices.flatten(1)).view(*indices.shape, 4)
            predicted = decode(every[indices], own, self.box2box_transform)
            return iou_and_giou(predicted, targets.boxes[:, :, None])

        with torch.no_grad():
            indices, distance, in_crowd = _candidates(anchors, targets)
            # The nearest anchor counts even if the box is so small that it lies outside.
            eligible = (distance < 0.25) | (distance == distance[..., :1])
            eligible &= (targets.classes >= 0)[..., None]
            merit = (overlaps(indices)[0] + 0.05) * ((-_CENTRALITY * distance).exp() + 1e-6)
            merit, best = (merit * eligible).topk(min(_POSITIVES, merit.shape[2]))
            indices = indices.gather(2, best)
            # An anchor that several boxes choose goes to the one that it suits best.
            claimed = _by_anchor(logits, indices, merit).gather(1, indices.flatten(1))
            positive = (merit > 0) & (merit >= claimed.view_as(merit))

        iou, giou = overlaps(indices)
        wanted = _by_anchor(logits, indices, iou.detach().clamp(min=_LOWEST_TARGET) * positive)
        counted, box_error = (valid & ~in_crowd) | (wanted > 0), ((1 - giou) * positive).sum()
        if teacher is not None:
            others = teacher[0].sigmoid() * (wanted == 0) * counted
            box_error = box_error + ((deltas - teacher[1]).abs().mean(2) * others.square()).sum()
            wanted = wanted + others
        error = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        error = (error * (logits.sigmoid() - wanted).square() * counted).sum()
        count = positive.sum().clamp(min=1)
        losses = {"loss_rpn_cls": error / count, "loss_rpn_loc": box_error / count}
        return {name: x * self.loss_weight.get(name, 1.0) for name, x in losses.items()}

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[Tensor, Tensor]:
        """Under a stock `GeneralizedRCNN`, hand `losses` the padded classes and boxes."""
        classes = pad_sequence([x.gt_classes for x in gt_instances], True, PADDING)
        boxes = pad_sequence([x.gt_boxes.tensor for x in gt_instances], True)
        return F.pad(classes, (0, 1), value=PADDING), F.pad(boxes, (0, 0, 0, 1))

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        classes: Tensor,
        deltas: list[Tensor],
        boxes: Tensor,
    ) -> dict[str, Tensor]:
        """Under a stock `GeneralizedRCNN`, return `batched_losses`."""
        joined, targets = torch.cat(logits, 1), Targets(boxes, classes)
        valid = torch.ones_like(joined, dtype=torch.bool)
        levels = [level.tensor for level in anchors]
        return self.batched_losses(levels, joined, torch.cat(deltas, 1), targets, valid)


def _candidates(anchors: list[Tensor], targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Find the anchors nearest to each box's centre, on the level that is nearest to its size.

    Returns:
        Their (N, G, M) indices, nearest first, and their squared distances in units of the box's
        sides. Also (N, A) flags for the anchors whose centre lies in a crowd.
    """
    boxes, every = targets.boxes, torch.cat(anchors)
    size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
    centre, cells = (boxes[..., 2:] + boxes[..., :2]) / 2, (every[:, 2:] + every[:, :2]) / 2
    x, y = (((cells[:, i] - centre[..., i, None]) / size[..., i, None]).square_() for i in (0, 1))
    in_crowd = ((torch.maximum(x, y) < 0.25) & (targets.classes == CROWD)[..., None]).any(1)

    areas = torch.stack([area(level[0]) for level in anchors])
    suited = (size.prod(-1, keepdim=True) / areas).log().abs().argmin(-1, keepdim=True)
    levels = torch.cat([torch.full_like(own[:, 0], i) for i, own in enumerate(anchors)])
    distance = x.add_(y).masked_fill_(levels != suited, torch.inf)
    distance, indices = distance.topk(min(_CANDIDATES, len(every)), largest=False)
    return indices, distance, in_crowd


def _by_anchor(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return the (N, A) largest of the (N, G, M) `values` that each anchor has, or else 0."""
    return torch.zeros_like(like).scatter_reduce_(1, indices.flatten(1), values.flatten(1), "amax")
