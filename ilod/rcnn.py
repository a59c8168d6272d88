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

from .data.catalog import registered_classes
from .devices import on_device, require_device
from .errors import InputError
from .gpu_memory import within_memory
from .kernels import select_dtype, select_kernels
from .methods import Finetune, Method, get_method
from .model_folder import require_compatible
from .modeling.batch import Batch, Canvases, Layout, collate
from .modeling.layers import takes_any_layout
from .modeling.runtime import Runtime
from .modeling.sampling import Samples
from .modeling.support import require_supported
from .settings import changed
from .weights import count_classes, grow_head, load_backbone, load_strictly, read_checkpoint

__all__ = ["IncrementalRCNN", "build_incremental", "training_classes"]


@META_ARCH_REGISTRY.register()
class IncrementalRCNN(GeneralizedRCNN):
    """The student. Its weights are a stock `GeneralizedRCNN`'s, with the method's beside them.

    Built from a config, it starts from MODEL.WEIGHTS. If those are a detector's, that detector is
    the teacher, and the head grows to the classes of DATASETS.TRAIN. Otherwise there is nothing to
    distil, and it trains as a plain Faster R-CNN.

    The teacher is kept out of the module tree, so that `train()`, optimizers, checkpointers and
    DistributedDataParallel never reach it.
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
        initialize: Callable[["IncrementalRCNN"], None] | None = None,
        **kwargs: Any,
    ) -> None:
        """`canvases` are by `training`. `initialize` loads the weights to start from."""
        super().__init__(**kwargs)
        self.canvases, self.precision = canvases, precision
        self.fast_kernels, self.cuda_graphs = fast_kernels, cuda_graphs
        self._runtimes: dict[bool, Runtime] = {}
        self.detection_batch = sys.maxsize  # Lowered if the GPU runs out of memory.
        self.num_old_classes = 0  # Those of the detector that it started from.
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
        require_supported(cfg)
        require_device(cfg.MODEL.DEVICE)
        name, method = cfg.MODEL.WEIGHTS, get_method(cfg.ILOD.METHOD)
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

        def initialize(model: IncrementalRCNN) -> None:
            if known is not None:
                load_strictly(model, grow_head(state, model.state_dict()), name)
                model.num_old_classes = known
            elif name:
                load_backbone(model, state, name, cfg)

        return super().from_config(cfg) | {
            "method": (Finetune if method.needs_teacher and teacher is None else method)(cfg),
            "teacher": teacher,
            "canvases": {mode: Canvases.from_config(cfg, mode) for mode in (True, False)},
            "precision": cfg.ILOD.PRECISION,
            "fast_kernels": cfg.ILOD.FAST_KERNELS,
            "cuda_graphs": cfg.ILOD.CUDA_GRAPHS,
            "initialize": initialize,
        }

    def forward(self, batched_inputs: list[dict]) -> Any:
        """Named losses in training mode; otherwise one {"instances": ...} for each picture."""
        if not self.training:
            return self.inference(batched_inputs)
        self.visualize(batched_inputs)
        return self.losses(self.collate(batched_inputs))

    @property
    def static_shapes(self) -> bool:
        """Whether batches are padded to a few fixed shapes, as CUDA graphs and cuDNN prefer."""
        return self.device.type == "cuda"

    def collate(self, inputs: list[dict]) -> Batch:
        if self.training and not all("instances" in item for item in inputs):
            raise InputError('In training, the dict of every picture needs "instances".')
        heads, training = self.roi_heads, self.training
        if not training:
            inputs = [{key: x[key] for key in ("image", "proposals") if key in x} for x in inputs]
        has_keypoints = training and getattr(heads, "keypoint_on", False)
        layout = Layout(
            heads.num_classes,
            self.backbone.size_divisibility,
            self.canvases[training] if self.static_shapes else None,
            masks=training and heads.mask_on,
            keypoints=heads.keypoint_head.num_keypoints if has_keypoints else 0,
            proposals=self.proposal_generator is None,
        )
        return collate(inputs, self.device, layout)

    def losses(self, batch: Batch, samples: Samples | None = None) -> dict[str, Tensor]:
        """The training step's forward pass. `samples` stand in for the random draw."""
        with torch.autocast(self.device.type, enabled=False):  # Each part chooses its own type.
            return self.method(*self.runtime().outputs(batch), samples)

    def inference(
        self,
        batched_inputs: list[dict],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list:
        """As `GeneralizedRCNN.inference`, but the results are on the CPU.

        Beside "instances", a postprocessed result has "proposal_boxes", an (R, 4) tensor.
        """
        assert not self.training
        if detected_instances is not None:
            return super().inference(batched_inputs, detected_instances, do_postprocess)
        results: list = []
        with on_device(self.device), torch.no_grad():
            batch = within_memory(lambda: self.collate(batched_inputs), self.device)

            def detect_next() -> list:
                part = slice(len(results), len(results) + self.detection_batch)
                images = Batch(*(x[part] for x in batch))
                return self._detect(images, batched_inputs[part], do_postprocess)

            while (left := len(batched_inputs) - len(results)) > 0:
                results += within_memory(detect_next, self.device, lambda: self._halve(left))
        return results

    def _halve(self, count: int) -> str | None:
        """From now on, detect in half as many images at once as have just failed to fit."""
        if (half := min(count, self.detection_batch) // 2) == 0:
            return None
        self.detection_batch = half
        return f"it detects in batches of {half}"

    def _detect(self, batch: Batch, batched_inputs: list[dict], do_postprocess: bool) -> list:
        with torch.autocast(self.device.type, enabled=False):
            found, proposals, features = self.runtime().detect(batch)
        sizes = [tuple(item["image"].shape[1:]) for item in batched_inputs]
        results = []
        for size, boxes, scores, classes in zip(sizes, *(x.cpu() for x in found), strict=True):
            real = classes >= 0
            fields = {"scores": scores[real], "pred_classes": classes[real]}
            results.append(Instances(size, pred_boxes=Boxes(boxes[real]), **fields))
        if self.runtime().student.shape_heads:  # The stock heads, on as many boxes as were found.
            features = {name: x.float().contiguous() for name, x in features.items()}
            results = [x.to(self.device) for x in results]
            results = self.roi_heads.forward_with_given_boxes(features, results)
        if not do_postprocess:
            return [x.to("cpu") for x in results]
        results = self._postprocess(results, batched_inputs, sizes)
        for result, size, boxes, valid in zip(
            results, sizes, *(x.cpu() for x in proposals), strict=True
        ):
            scale = torch.tensor(result["instances"].image_size) / torch.tensor(size)
            result["instances"] = result["instances"].to("cpu")
            result["proposal_boxes"] = boxes[valid] * scale.flip(0).repeat(2)
        return results

    def visualize(self, inputs: list[dict]) -> None:
        """Every VIS_PERIOD iterations, send TensorBoard a picture of labels and proposals."""
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            with torch.no_grad():
                boxes, valid = self.runtime().student(self.collate(inputs[:1])).proposals()
            proposals = Instances((0, 0), proposal_boxes=Boxes(boxes[valid]))
            self.visualize_training([inputs[0] | {"image": inputs[0]["image"].cpu()}], [proposals])

    def runtime(self) -> Runtime:
        """The fast forms for the present mode, rebuilt if a weight that they folded has changed."""
        if self.training not in self._runtimes or self._runtimes[self.training].stale:
            dtype = select_dtype(self.device, self.precision)
            kernels = select_kernels(self.device, dtype, self.fast_kernels)
            teacher = self.teacher if self.training else None
            with on_device(self.device):
                self._runtimes[self.training] = Runtime(self, teacher, kernels, self.cuda_graphs)
        return self._runtimes[self.training]

    def train(self, mode: bool = True) -> "IncrementalRCNN":
        if mode:  # Fused optimizers and graphs change weights without a trace in their version.
            self._runtimes.pop(False, None)
        super().train(mode)
        for module in self.modules() if self.num_old_classes else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # The new pictures' statistics would replace the old ones'.
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Detectron2's checkpointer drops tensors of the wrong shape and only warns.
        is_detector = any(
            key.startswith(("proposal_generator.", "roi_heads.box_head.")) for key in state_dict
        )
        if is_detector and not self.num_old_classes and count_classes(dict(state_dict)) is None:
            raise InputError(
                "The checkpoint has another number of classes than the model. To add classes to "
                "it, name it in MODEL.WEIGHTS before the model is built."
            )
        self._runtimes.clear()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _apply(self, fn: Callable, *args: Any, **kwargs: Any) -> "IncrementalRCNN":
        self._runtimes.clear()
        if self.teacher is not None:
            self.teacher._apply(fn, *args, **kwargs)
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runtimes": {}}


def build_incremental(cfg: CfgNode) -> IncrementalRCNN:
    """As Detectron2's `build_model`, but a stock Faster R-CNN's config will do too."""
    require_supported(cfg)
    return build_model(changed(cfg, {"MODEL.META_ARCHITECTURE": "IncrementalRCNN"}))


def training_classes(cfg: CfgNode) -> list[str] | None:
    """The class names that the training data has registered, if any."""
    for name in cfg.DATASETS.TRAIN:
        with contextlib.suppress(InputError):
            return registered_classes(name)
    return None
