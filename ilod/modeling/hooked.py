"""Running a model on which a user has registered hooks, so that they fire as in Detectron2.

Detection simply calls the stock modules. Training keeps its batched step, in which the layers are
then called as modules. The RPN and the RoI heads are called with their stock arguments, and the
batched step stands in for their `forward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .backbone import Features
from .batch import Batch, input_size
from .network import ModelOutputs, Regions
from .runtime import Runtime

__all__ = ["detect_with_hooks", "losses_with_hooks"]


def detect_with_hooks(model: GeneralizedRCNN, inputs: list[dict]) -> tuple[list, list[Tensor]]:
    """Detect with the stock modules, which also keeps gradients, as Grad-CAM needs.

    Returns:
        For each image, its `Instances` and its (R, 4) proposals, in the pixels of the input.
    """
    images = model.preprocess_image(inputs)
    features = model.backbone(images.tensor)
    if model.proposal_generator is None:
        proposals = [item["proposals"].to(model.device) for item in inputs]
    else:
        proposals, _ = model.proposal_generator(images, features, None)
    instances, _ = model.roi_heads(images, features, proposals, None)
    return instances, [x.proposal_boxes.tensor.cpu() for x in proposals]


def losses_with_hooks(model: Any, runtime: Runtime, inputs: list[dict], batch: Batch) -> dict:
    """Return the named losses of an `IncrementalRCNN`. What a hook changes takes effect.

    All the losses, the RPN's too, come out of the RoI heads, since they depend on the method.
    """
    images = ImageList(runtime.student.normalize(batch), list(map(input_size, inputs)))
    ground_truth = [item["instances"].to(model.device) for item in inputs]
    features, teacher_features = runtime.features(batch)
    outputs: list[ModelOutputs] = []

    def propose(images: ImageList, features: Features, _: Any = None) -> tuple[list, dict]:
        outputs.append(student := ModelOutputs(runtime.student, batch, features))
        rows = zip(images.image_sizes, *student.proposals(training=True), strict=True)
        return [Instances(size, proposal_boxes=Boxes(x[valid])) for size, x, valid in rows], {}

    def compute_losses(_: Any, features: Features, proposals: list, __: Any = None) -> tuple:
        student, boxes = outputs[0], [x.proposal_boxes.tensor for x in proposals]
        slots = student.proposals(training=True).valid.shape[1]
        student.features, student.training_proposals = features, _padded(boxes, slots)
        return proposals, model.method(student, runtime.teacher_outputs(batch, teacher_features))

    proposals, rpn_losses = _call(model.proposal_generator, propose, images, features, ground_truth)
    _, losses = _call(model.roi_heads, compute_losses, images, features, proposals, ground_truth)
    return losses | rpn_losses


def _call(module: nn.Module | None, forward: Callable, *args: Any) -> Any:
    """Call `module`, and so its hooks, with another function in place of its `forward`."""
    if module is None:
        return forward(*args)
    module.forward = forward
    try:
        return module(*args)
    finally:
        del module.forward


def _padded(boxes: list[Tensor], slots: int) -> Regions:
    padded = pad_sequence([*boxes, boxes[0].new_zeros(slots, 4)], batch_first=True)[:-1]
    counts = torch.tensor([len(x) for x in boxes], device=padded.device)
    return Regions(padded, torch.arange(padded.shape[1], device=padded.device) < counts[:, None])
