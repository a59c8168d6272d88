"""A trained model, ready to detect."""

import gc
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_on_dataset
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm

from . import registration  # noqa: F401
from .checkpoint.model_files import find_model
from .checkpoint.model_folder import thresholds_of
from .config.honoured import for_measuring
from .config.keys import changed
from .config.loading import import_user_code, override
from .data.images import is_reversed, resize, resized_shape
from .data.loaders import DetectionLoader, detection_batches, registered_records
from .data.proposals.edgeboxes import EdgeBoxes
from .data.proposals.source import ProposalSource, edge_boxes
from .data.readers.dataset import Record
from .evaluation.coco import build_evaluator
from .evaluation.detections import Detections
from .evaluation.matching import Matching
from .evaluation.precision_recall import with_precision_recall
from .evaluation.results import as_scores, conditions
from .modeling.meta_arch import IncrementalRCNN, build_incremental
from .utils.console import track
from .utils.devices import default_device, to_device

__all__ = ["Detector"]


class Detector:
    """A trained detector, whose weights are loaded from MODEL.WEIGHTS when it is first used.

    Calling it follows the config's score threshold. `detect_records` and `evaluate` are for
    measuring, so they use a low threshold whatever the config says.
    """

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        self.class_names = list(class_names)
        alone = {"DATASETS.TRAIN": (), "ILOD.METHOD": "finetune"}  # No growing, and no teacher.
        self.cfg = changed(cfg, alone | {"MODEL.ROI_HEADS.NUM_CLASSES": len(class_names)})

    @classmethod
    def open(
        cls,
        model: str | Path,
        config: str | Path | None = None,
        class_names: str | Path | Sequence[str] | None = None,
        settings: Sequence[Any] = (),
        command: str = "predict",
    ) -> "Detector":
        """Open a model as the commands do, on a GPU if there is one.

        Args:
            model: a model folder, a checkpoint or a model-zoo name.
            config: a checkpoint's config file or model-zoo name.
            class_names: a checkpoint's class names, as a list or a file.
            settings: config keys and values in turn.
            command: a key that this command would not honour is refused.
        """
        import_user_code(settings)
        files = find_model(model, config, class_names)
        cfg = changed(files.cfg, {"MODEL.DEVICE": default_device()})
        override(cfg, settings, command)
        return cls(cfg, files.class_names)

    @property
    def thresholds(self) -> dict[str, float]:
        """Return the best-F1 thresholds in the model's folder, by class name. It may lack some."""
        return thresholds_of(self.cfg.MODEL.WEIGHTS, self.class_names)

    @cached_property
    def model(self) -> IncrementalRCNN:
        """Return the model, in eval mode."""
        return build_incremental(self.cfg).eval()

    @cached_property
    def _measuring_model(self) -> IncrementalRCNN:
        cfg = for_measuring(self.cfg)
        return self.model if cfg == self.cfg else build_incremental(cfg).eval()

    def release(self) -> None:
        """Free the model's memory. It is loaded again if it is needed."""
        for name in "model", "_measuring_model":
            vars(self).pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> list[Instances]:
        """Detect objects in some images.

        Args:
            images: (H, W, 3) uint8 RGB arrays, of any sizes.

        Returns:
            Each image's `Instances`, in its own pixels, as `DefaultPredictor` gives them.
        """
        limits = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        sizes = {i: resized_shape(x.shape[0], x.shape[1], *limits) for i, x in enumerate(images)}
        instances: dict[int, Instances] = {}
        inputs = {}
        if self.model.device.type == "cpu" and (trunk := self.model.runtime().add_trunk_features):
            # A batch has images of one size, and often too few to keep every core on the trunk.
            inputs = dict(enumerate(trunk([self._input(images[i], sizes[i]) for i in sizes])))
        for batch in detection_batches(self.cfg, sizes):
            results = self.model([inputs.get(i) or self._input(images[i], sizes[i]) for i in batch])
            instances |= {i: result["instances"] for i, result in zip(batch, results, strict=True)}
        return [instances[i] for i in sizes]

    def _input(self, pixels: np.ndarray, size: tuple[int, int]) -> dict:
        item: dict[str, Any] = {"height": pixels.shape[0], "width": pixels.shape[1]}
        if self.cfg.MODEL.LOAD_PROPOSALS:
            count = self.cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
            boxes = Boxes(torch.from_numpy(self.edge_boxes(pixels).boxes[:count]))
            boxes.scale(size[1] / item["width"], size[0] / item["height"])
            item["proposals"] = Instances(size, proposal_boxes=boxes)
        pixels = pixels[..., ::-1] if is_reversed(self.cfg.INPUT.FORMAT) else pixels
        image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        image = resize(to_device(image, self.model.device).permute(2, 0, 1), size)
        return item | {"image": image}

    @cached_property
    def edge_boxes(self) -> EdgeBoxes:
        """Return the source of a Fast R-CNN's proposals for images that come without any."""
        return edge_boxes(self.cfg)

    def _proposals(self, records: Sequence[Record]) -> ProposalSource:
        return ProposalSource(self.cfg, self.cfg.DATASETS.PROPOSAL_FILES_TEST, lambda: [*records])

    @torch.no_grad()
    def detect_records(self, records: Sequence[Record], title: str) -> Detections:
        """Return the detections in some dataset dicts, under a progress bar named `title`."""
        if self.cfg.MODEL.LOAD_PROPOSALS and not all("proposal_boxes" in x for x in records):
            records = self._proposals(records).attach(records)
        numbered = [record | {"image_id": index} for index, record in enumerate(records)]
        parts = [
            Detections.of(item["image_id"], result["instances"])
            for batch in track(DetectionLoader(self.cfg, numbered), title)
            for item, result in zip(batch, self._measuring_model(batch), strict=True)
        ]
        return Detections.join(part for own in comm.all_gather(parts) for part in own)

    def evaluate(self, dataset: str, title: str) -> tuple[dict[str, Any], Detections]:
        """Evaluate the model on a registered dataset, in every process.

        Args:
            dataset: the dataset's name.
            title: the name of the progress bar.

        Returns:
            The fields of `experiment.results.Scores`, and the detections that were scored.
        """
        if self.cfg.MODEL.LOAD_PROPOSALS:
            dataset = self._proposals(registered_records([dataset])).register(dataset)
        batches = track(DetectionLoader(self.cfg, registered_records([dataset])), title)
        evaluator = build_evaluator(dataset)
        results = inference_on_dataset(self._measuring_model, batches, evaluator)
        if not comm.is_main_process():  # Only the main process has the results.
            return comm.all_gather(None)[0]
        scores = conditions(dataset) | as_scores(results) | {"evidence": evaluator.evidence}
        matching = Matching.of(evaluator.detections, evaluator.ground_truth)
        scores["thresholds"] = "stored" if (thresholds := self.thresholds) else "default"
        scores = with_precision_recall(scores, matching, thresholds)
        return comm.all_gather((scores, evaluator.detections))[0]
