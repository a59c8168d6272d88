"""The meta-architecture: a stock Faster R-CNN that learns beside a frozen copy of its old self."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..checkpoint.model_folder import require_compatible
from ..checkpoint.weights import (
    count_classes,
    grow_head,
    load_backbone,
    load_strictly,
    read_checkpoint,
)
from ..config.keys import changed
from ..config.support import require_supported
from ..data.catalog import registered_classes
from ..data.feature_cache import FeatureCache
from ..errors import InputError
from ..utils.devices import on_device, require_device
from ..utils.gpu_memory import within_memory
from .batch import Batch, BatchSpec, Canvases, collate, input_size
from .hooked import detect_with_hooks, losses_with_hooks
from .kernels import select_dtype, select_kernels
from .layers import takes_any_layout
from .method import Method, get_method
from .runtime import Runtime
from .sampling import Samples

__all__ = ["IncrementalRCNN", "build_incremental", "training_classes"]


@META_ARCH_REGISTRY.register()
class IncrementalRCNN(GeneralizedRCNN):
    """The student. Its weights are a stock `GeneralizedRCNN`'s, with the method's beside them.

    Built from a config, it starts from MODEL.WEIGHTS. If those are a detector's, that detector is
    the teacher, and the head grows to the classes of DATASETS.TRAIN. Otherwise there is nothing to
    distil, and it trains as a plain Faster R-CNN.

    The teacher is kept out of the module tree, so that `train()`, optimizers, checkpointers and
    DistributedDataParallel never reach it.

    Args:
        method: computes the losses.
        teacher: the old detector, if the method needs one.
        canvases: the shapes that a GPU pads to, for training (True) and for testing (False).
        precision, fast_kernels, cuda_graphs: the ILOD keys of those names.
        feature_cache: keeps the features of a frozen vision transformer.
        initialize: a function that loads the weights to start from into the new model.
        kwargs: the arguments of `GeneralizedRCNN`.

    Attributes:
        num_old_classes: the number of classes of the detector that it started from.
        detection_batch: the most images to detect in at once. It falls if a GPU runs out of memory.
    """

    teacher: GeneralizedRCNN | None

    @configurable
    def __init__(
        self,
        *,
        method: Method,
        teacher: GeneralizedRCNN | None = None,
        canvases: Mapping[bool, Canvases],
        precision: str = "auto",
        fast_kernels: bool = True,
        cuda_graphs: bool = True,
        feature_cache: FeatureCache | None = None,
        initialize: Callable[["IncrementalRCNN"], None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.canvases, self.precision = canvases, precision
        self.fast_kernels, self.cuda_graphs = fast_kernels, cuda_graphs
        self.feature_cache = feature_cache
        self._runtimes: dict[bool, Runtime] = {}
        self.num_old_classes, self.detection_batch = 0, sys.maxsize
        object.__setattr__(self, "teacher", teacher and teacher.eval().requires_grad_(False))
        if initialize is not None:
            initialize(self)
        if all(map(takes_any_layout, self.children())):
            for module in self.modules():  # As the activations are, to save reordering gradients.
                if isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.method = method
        method.initialize(self, teacher)
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Read MODEL.WEIGHTS and the training data's classes, and return the arguments."""
        require_supported(cfg)
        require_device(cfg.MODEL.DEVICE)
        name, method = cfg.MODEL.WEIGHTS, get_method(cfg.ILOD.METHOD)
        name = f"timm/{cfg.MODEL.VIT.NAME}" if name == "timm/auto" else name
        state = read_checkpoint(name)["model"] if name else {}
        known, names = count_classes(state), training_classes(cfg)
        total = len(names) if names else cfg.MODEL.ROI_HEADS.NUM_CLASSES
        cfg = changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": total})

        teacher = None
        if known is not None:
            if known > total:
                raise InputError(
                    f"{name} has {known} classes, but the model is to have {total}. The training "
                    "data's `thing_classes` must list the old classes and then the new ones."
                )
            require_compatible(name, cfg, names)
            if method.needs_teacher:
                teacher = GeneralizedRCNN(changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": known}))
                load_strictly(teacher, state, name)
        elif method.needs_teacher:
            method = get_method("finetune")

        def initialize(model: IncrementalRCNN) -> None:
            if known is not None:
                load_strictly(model, grow_head(state, model.state_dict()), name)
                model.num_old_classes = known
            elif name and hasattr(model.backbone, "load_pretrained"):
                model.backbone.load_pretrained(state, name)
            elif name:
                load_backbone(model, state, name, cfg)

        return super().from_config(cfg) | {
            "method": method.from_config(cfg),
            "teacher": teacher,
            "canvases": {mode: Canvases.from_config(cfg, mode) for mode in (True, False)},
            "precision": cfg.ILOD.PRECISION,
            "fast_kernels": cfg.ILOD.FAST_KERNELS,
            "cuda_graphs": cfg.ILOD.CUDA_GRAPHS,
            "feature_cache": FeatureCache.from_config(cfg),
            "initialize": initialize,
        }

    def forward(self, batched_inputs: list[dict]) -> Any:
        """Return named losses in training mode, and otherwise the results of `inference`.

        Args:
            batched_inputs: one dict for each image, as `modeling.batch.collate` describes.
        """
        if not self.training:
            return self.inference(batched_inputs)
        self.visualize(batched_inputs)
        batch = self.collate(batched_inputs)
        if not (runtime := self.runtime()).hooked:
            return self.losses(batch)
        with torch.autocast(self.device.type, enabled=False):
            return losses_with_hooks(self, runtime, batched_inputs, batch)

    @property
    def static_shapes(self) -> bool:
        """Whether batches are padded to a few fixed shapes, as CUDA graphs and cuDNN prefer."""
        return self.device.type == "cuda"

    def collate(self, inputs: list[dict], training: bool | None = None) -> Batch:
        """Pad input dicts into a batch for training or for detection, by default by the mode."""
        training = self.training if training is None else training
        return self._collate(self.runtime(), inputs, training)

    def _collate(self, runtime: Runtime, inputs: list[dict], training: bool) -> Batch:
        heads = self.roi_heads
        if training and not all("instances" in item for item in inputs):
            raise InputError('In training, the dict of every image needs "instances".')
        if not training:
            labels = "instances", "crowd_boxes", "box_masks", "complete_classes"
            inputs = [{key: x for key, x in item.items() if key not in labels} for item in inputs]
        has_keypoints = training and getattr(heads, "keypoint_on", False)
        if runtime.add_trunk_features is not None:
            inputs = runtime.add_trunk_features(inputs)
        spec = BatchSpec(
            heads.num_classes,
            self.num_old_classes,
            self.backbone.size_divisibility,
            self.canvases[training] if self.static_shapes else None,
            masks=training and heads.mask_on,
            keypoints=heads.keypoint_head.num_keypoints if has_keypoints else 0,
            proposals=self.proposal_generator is None,
            trunk_strides=runtime.student.backbone.trunk_strides,
        )
        return collate(inputs, self.device, spec)

    def losses(self, batch: Batch, samples: Samples | None = None) -> dict[str, Tensor]:
        """Return the named losses on a batch. `samples` stand in for the random draw."""
        with torch.autocast(self.device.type, enabled=False):  # Each part chooses its own type.
            return self.method(*self.runtime().outputs(batch), samples)

    def inference(
        self,
        batched_inputs: list[dict],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list:
        """Detect as `GeneralizedRCNN.inference` does, but return the results on the CPU.

        Returns:
            For each image, a dict of "instances" and of its (R, 4) "proposal_boxes", in the pixels
            of the original image. Without `do_postprocess`, only the `Instances`, in those of the
            input.
        """
        assert not self.training
        if detected_instances is not None:
            return super().inference(batched_inputs, detected_instances, do_postprocess)
        results: list = []

        def detect_next() -> list:
            part = slice(len(results), len(results) + self.detection_batch)
            inputs = batched_inputs[part]
            if runtime.hooked:
                found = detect_with_hooks(self, inputs)
            else:
                is_whole = len(inputs) == len(batched_inputs)
                found = self._detect(runtime, batch if is_whole else batch.select(part), inputs)
            return (
                self._rescale(*found, inputs) if do_postprocess else [x.to("cpu") for x in found[0]]
            )

        with on_device(self.device):
            runtime = within_memory(self.runtime, self.device)
            batch = within_memory(
                lambda: self._collate(runtime, batched_inputs, False), self.device
            )
            while (left := len(batched_inputs) - len(results)) > 0:
                results += within_memory(detect_next, self.device, lambda: self._halve(left))
        return results

    def _halve(self, count: int) -> str | None:
        """From now on, detect in half as many images at once as have just failed to fit."""
        if (half := min(count, self.detection_batch) // 2) == 0:
            return None
        self.detection_batch = half
        return f"it detects in batches of {half}"

    @torch.no_grad()
    def _detect(self, runtime: Runtime, batch: Batch, inputs: list[dict]) -> tuple[list, list]:
        """Return each image's `Instances` and proposals, in the pixels of the input."""
        with torch.autocast(self.device.type, enabled=False):
            detections, proposals, features = runtime.detect(batch)
        found = []
        for item, boxes, scores, classes in zip(
            inputs, *(x.cpu() for x in detections), strict=True
        ):
            real = classes >= 0
            fields = {"scores": scores[real], "pred_classes": classes[real]}
            found.append(Instances(input_size(item), pred_boxes=Boxes(boxes[real]), **fields))
        if runtime.student.instance_heads:  # The stock heads, on as many boxes as were found.
            features = {name: x.float().contiguous() for name, x in features.items()}
            found = [x.to(self.device) for x in found]
            found = self.roi_heads.forward_with_given_boxes(features, found)
        return found, [x[valid] for x, valid in zip(*(x.cpu() for x in proposals), strict=True)]

    def _rescale(self, found: list, proposals: list[Tensor], inputs: list[dict]) -> list[dict]:
        sizes = list(map(input_size, inputs))
        results = self._postprocess(found, inputs, sizes)
        for result, size, boxes in zip(results, sizes, proposals, strict=True):
            scale = torch.tensor(result["instances"].image_size) / torch.tensor(size)
            result["instances"] = result["instances"].to("cpu")
            result["proposal_boxes"] = boxes * scale.flip(0).repeat(2)
        return results

    def visualize(self, inputs: list[dict]) -> None:
        """Every VIS_PERIOD iterations, send TensorBoard an image of ground truth and proposals."""
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            with torch.no_grad():
                boxes, valid = self.runtime().outputs(self.collate(inputs[:1]))[0].proposals()
            proposals = Instances((0, 0), proposal_boxes=Boxes(boxes[valid]))
            self.visualize_training([inputs[0] | {"image": inputs[0]["image"].cpu()}], [proposals])

    def runtime(self) -> Runtime:
        """Return the fast forms for the present mode, which are rebuilt if the model changes."""
        if self.training not in self._runtimes or self._runtimes[self.training].is_stale(self):
            # A new runtime marks the weights afresh, which would hide a change from the other.
            self._runtimes = {key: x for key, x in self._runtimes.items() if not x.is_stale(self)}
            dtype = select_dtype(self.device, self.precision)
            kernels = select_kernels(self.device, dtype, self.fast_kernels)
            teacher = self.teacher if self.training else None
            with on_device(self.device):
                self._runtimes[self.training] = Runtime(
                    self, teacher, kernels, self.cuda_graphs, self.feature_cache
                )
        return self._runtimes[self.training]

    def train(self, mode: bool = True) -> "IncrementalRCNN":
        """Set the mode. When classes are added, BatchNorm keeps the old statistics in either."""
        if mode:  # A CUDA graph's changes to the weights cannot be noticed.
            self._runtimes.pop(False, None)
        super().train(mode)
        for module in self.modules() if self.num_old_classes else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights, but refuse a detector's that have lost their predictor.

        Detectron2's checkpointer drops tensors of the wrong shape, and only warns.
        """
        is_detector = any(
            key.startswith(("proposal_generator.", "roi_heads.box_head.")) for key in state_dict
        )
        if is_detector and not self.num_old_classes and count_classes(dict(state_dict)) is None:
            raise InputError(
                "The checkpoint has another number of classes than the model. To add classes to "
                "it, name it in MODEL.WEIGHTS before the model is built."
            )
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _apply(self, fn: Callable, *args: Any, **kwargs: Any) -> "IncrementalRCNN":
        self._runtimes.clear()
        if self.teacher is not None:
            self.teacher._apply(fn, *args, **kwargs)
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runtimes": {}}


def build_incremental(cfg: CfgNode) -> IncrementalRCNN:
    """Build an `IncrementalRCNN` as `build_model` does, from a stock Faster R-CNN's config too."""
    require_supported(cfg)
    return build_model(changed(cfg, {"MODEL.META_ARCHITECTURE": "IncrementalRCNN"}))


def training_classes(cfg: CfgNode) -> list[str] | None:
    """Return the class names that DATASETS.TRAIN has registered, or None if it has none."""
    for name in cfg.DATASETS.TRAIN:
        with contextlib.suppress(InputError):
            return registered_classes(name)
    return None
