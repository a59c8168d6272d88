"""A stock detector as one traceable function from an image to its detections."""

from collections.abc import Callable
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import ROI_HEADS_REGISTRY, GeneralizedRCNN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..checkpoint.weights import load_strictly, read_checkpoint
from ..config.keys import changed
from ..errors import InputError
from .resize import resize_shortest_edge, size_of

__all__ = ["ExportableModel", "OutputTensors"]

OutputTensors = dict[str, Tensor]

_CHANNELS = {"RGB": [0, 1, 2], "BGR": [2, 1, 0]}


class ExportableModel(nn.Module):
    """A detector with its resizing and post-processing, as one module that can be traced.

    The score threshold is a buffer, so that it can still be changed in the exported graph.
    """

    score_threshold: Tensor

    def __init__(self, model: GeneralizedRCNN, cfg: CfgNode) -> None:
        """Wrap a model on the CPU with the test-time settings of its config."""
        super().__init__()
        self.model = model
        self.channels = _CHANNELS[cfg.INPUT.FORMAT]
        self.min_size, self.max_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.register_buffer("score_threshold", torch.tensor(cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST))
        self.eval().requires_grad_(False)

        heads = self.model.roi_heads
        self.output_names = ["boxes", "scores", "classes"]
        self.output_names += ["masks"] * heads.mask_on
        self.output_names += ["keypoints"] * getattr(heads, "keypoint_on", False)

    @classmethod
    def load(cls, cfg: CfgNode) -> Self:
        """Build the detector that a config describes, and load its MODEL.WEIGHTS."""
        if cfg.MODEL.META_ARCHITECTURE not in ("GeneralizedRCNN", "IncrementalRCNN"):
            raise InputError(
                f"Cannot export MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE}, "
                "only GeneralizedRCNN."
            )
        if cfg.INPUT.FORMAT not in _CHANNELS:
            raise InputError(f"Cannot export INPUT.FORMAT {cfg.INPUT.FORMAT}, only RGB and BGR.")
        cfg = changed(cfg, {"MODEL.DEVICE": "cpu"})
        if cfg.MODEL.ROI_HEADS.NAME == "CascadeROIHeads":
            cfg = changed(cfg, {"MODEL.ROI_HEADS.NAME": "TraceableCascadeROIHeads"})
        model = GeneralizedRCNN(cfg)
        load_strictly(model, read_checkpoint(cfg.MODEL.WEIGHTS)["model"], cfg.MODEL.WEIGHTS)
        return cls(model, cfg)

    def forward(self, image: Tensor) -> OutputTensors:
        """Detect objects in an (H, W, 3) uint8 RGB image.

        Returns:
            The tensors of `output_names` for M detections, best first, in the image's own pixels.
        """
        resized = resize_shortest_edge(image, self.min_size, self.max_size)
        with _OneImage():
            instances = self._detect(resized)
        size = size_of(image).float()
        return self._restore(instances, size, size / size_of(resized).float())

    def reference(self, image: Tensor) -> OutputTensors:
        """Do as `forward` does, with Detectron2's own resizing and nothing arranged for tracing."""
        pixels = image.numpy()
        resize = ResizeShortestEdge([self.min_size, self.min_size], self.max_size)
        resized = torch.tensor(resize.get_transform(pixels).apply_image(pixels))
        size = size_of(image).float()
        return self._restore(self._detect(resized), size, size / size_of(resized))

    def _detect(self, resized: Tensor) -> Instances:
        for module in self.model.modules():
            if isinstance(module, FastRCNNOutputLayers):
                module.test_score_thresh = self.score_threshold
        image = resized.permute(2, 0, 1)[self.channels].float()
        return self.model.inference([{"image": image}], do_postprocess=False)[0]

    def _restore(self, instances: Instances, size: Tensor, scale: Tensor) -> OutputTensors:
        """Scale back to the image's pixels. `detector_postprocess` cannot be traced with masks."""
        boxes = Boxes(instances.pred_boxes.tensor * scale[[1, 0, 1, 0]])
        boxes.clip(size)
        fields = {
            "boxes": boxes.tensor,
            "scores": instances.scores,
            "classes": instances.pred_classes,
        }
        if "masks" in self.output_names:
            fields["masks"] = instances.pred_masks[:, 0]
        if "keypoints" in self.output_names:
            fields["keypoints"] = instances.pred_keypoints * torch.cat(
                [scale[[1, 0]], torch.ones(1)]
            )
        keep = boxes.nonempty().nonzero()[:, 0]
        return {name: values[keep] for name, values in fields.items()}


@ROI_HEADS_REGISTRY.register()
class TraceableCascadeROIHeads(CascadeROIHeads):
    """Cascade heads without the scaling of gradients, which no exported file can hold."""

    def _run_stage(self, features: list[Tensor], proposals: list[Instances], stage: int) -> Any:
        pooled = self.box_pooler(features, [x.proposal_boxes for x in proposals])
        return self.box_predictor[stage](self.box_head[stage](pooled))


class _OneImage(TorchFunctionMode):
    """Skips the splitting of a batch of one, which would fix the number of regions in a trace."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.split and isinstance(args[1], list) and len(args[1]) == 1:
            return (args[0],)
        if func is torch.unique:  # From 40,000 boxes on, NMS loops over the classes that it meets.
            raise InputError("Too many boxes to export. Raise MODEL.ROI_HEADS.SCORE_THRESH_TEST.")
        return func(*args, **(kwargs or {}))
