"""The original ILOD (Shmelkov, Schmid and Alahari, 2017): Fast R-CNN on fixed proposals."""

import torch
from torch import Tensor

from ..losses import roi_distillation
from ..modeling.boxes import take
from ..modeling.method import register_method
from ..modeling.network import ModelOutputs, Regions
from .faster_ilod import ILOD

__all__ = ["OriginalILOD"]


@register_method("original_ilod")
class OriginalILOD(ILOD):
    """Distils where the teacher is least sure of background, and centres on its columns alone."""

    capturable = True

    def candidates(self, teacher: ModelOutputs) -> Regions:
        """Return the proposals to which the teacher gives the lowest background probability."""
        boxes, valid = teacher.proposals(training=True)
        background = teacher.classify(boxes).logits.softmax(-1)[..., -1].masked_fill(~valid, 2)
        count = min(self.settings.ROI_CANDIDATES, boxes.shape[1])
        best = background.topk(count, largest=False).indices
        return Regions(take(boxes, best), valid.gather(1, best))

    @staticmethod
    def compare_regions(  # type: ignore[override]
        teacher_logits: Tensor, teacher_deltas: Tensor, logits: Tensor, deltas: Tensor, mask: Tensor
    ) -> Tensor:
        """Return `roi_distillation`, with the student's logits centred without the new classes."""
        known = torch.cat([logits[..., : teacher_logits.shape[-1] - 1], logits[..., -1:]], -1)
        return roi_distillation(teacher_logits, teacher_deltas, known, deltas, mask)
