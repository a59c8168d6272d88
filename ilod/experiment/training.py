"""Training and evaluating one model, each only once and never over another model's files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from ..checkpoint.model_folder import ModelFolder, history
from ..checkpoint.version import FORMAT_VERSION
from ..config.honoured import for_measuring
from ..config.keys import changed, differences
from ..data.seen import seen_by
from ..engine.checkpointer import detector_state, save_checkpoint
from ..engine.hooks import ProgressHook
from ..engine.launch import any_process
from ..engine.trainer import IncrementalTrainer
from ..errors import InputError
from ..evaluation.retention import STILL_DETECTED
from ..methods import get_method
from ..methods.prototypes import Prototypes
from ..predictor import Detector
from ..utils.console import logging_to, say
from ..utils.files import remove_leftovers, write_json, write_text
from ..utils.paths import portable
from .locks import locked
from .provenance import evaluation_inputs, from_version_1, training_inputs

__all__ = ["Training"]


class _Trainer(IncrementalTrainer):
    def test(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate during the training only. The finished model is evaluated from its folder."""
        return super().test(*args, **kwargs) if self.iter + 1 < self.max_iter else {}


@dataclass
class Training:
    """The training that `cfg` describes, whose model goes to OUTPUT_DIR."""

    title: str
    cfg: CfgNode
    class_names: list[str]
    base: bool = False  # It has no teacher, so the method plays no part.
    deployed: CfgNode | None = None  # The config to save with the model, if not `cfg`.

    RECORD: ClassVar[str] = "training.json"  # The file that lists what decided the weights.

    @property
    def folder(self) -> ModelFolder:
        """Return the model folder that this training writes."""
        return ModelFolder(Path(self.cfg.OUTPUT_DIR))

    @property
    def has_teacher(self) -> bool:
        """Return whether the training starts from an earlier step's model."""
        return not self.base and not get_method(self.cfg.ILOD.METHOD).joint

    @property
    def _record(self) -> Path:
        return self.folder.path / self.RECORD

    def train(self, resume: bool = False, prepare: Callable[[], None] = lambda: None) -> bool:
        """Train the model, unless this very training has finished before.

        Args:
            resume: continue from the last checkpoint of an interrupted training.
            prepare: called before training, once the folder is known to be this training's.

        Returns:
            Whether any training was done.
        """
        inputs = training_inputs(self.cfg, self.class_names, self.base)
        with locked(self.folder.path, shared=True):
            if not self._begin(inputs, resume):
                return False
            prepare()
            cfg = self.cfg
            seed_all_rng(None if cfg.SEED < 0 else cfg.SEED)
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
            with logging_to(self.folder.path / "log.txt"):
                trainer = _Trainer(cfg, self.deployed)
                say(" ".join(trainer.computation))
                trainer.resume_or_load(resume)
                if comm.is_main_process():
                    trainer.register_hooks([ProgressHook(self.title)])
                trainer.train()
            trainer.checkpointer.prune(keep=0)
            comm.synchronize()
        return True

    def adopt(self, weights: str) -> None:
        """Save a trained detector's checkpoint as this training's result, without training."""
        cfg = changed(self.cfg, {"MODEL.WEIGHTS": weights})
        model = IncrementalTrainer.build_model(changed(cfg, {"ILOD.METHOD": "finetune"}))
        inputs = training_inputs(changed(cfg, {"DATASETS.TRAIN": ()}), self.class_names, True)
        inputs = {key: inputs[key] for key in ("the class order", "MODEL.WEIGHTS")}
        is_new = not self.folder.holds(weights) and self._begin(inputs, False)
        if is_new and comm.is_main_process():
            save_checkpoint(self.folder.weights, {"model": detector_state(model)})
            if prototypes := Prototypes.of(weights):
                prototypes.save(self.folder.prototypes)
            steps = history(weights, self.class_names)
            seen_by(weights).save(self.folder)
            self.folder.describe(cfg, self.class_names, steps)
        comm.synchronize()

    def _begin(self, inputs: dict[str, Any], resume: bool) -> bool:
        """Claim the folder, and say whether there is anything left to do."""
        folder = self.folder
        started = folder.finished or folder.config.exists() or any(folder.path.glob("*.pth"))
        if started:
            self.require_same(inputs)
            if folder.finished:
                say(f"{self.title}: already in {folder.path}")
                return False
            if not resume and any(folder.path.glob("model_[0-9]*.pth")):
                raise InputError(
                    f"{folder.path} holds an unfinished training. Pass --resume to go on with it, "
                    "or delete the folder to start again."
                )
        comm.synchronize()
        if comm.is_main_process():
            remove_leftovers(folder.path)
            write_json(self._record, {"format_version": FORMAT_VERSION} | inputs)
            write_text(folder.path / "training.yaml", portable(self.cfg).dump())
        return True

    def require_same(self, inputs: dict[str, Any]) -> None:
        """Raise if the folder's model was trained with other values for any of `inputs`."""
        if not self._record.is_file():
            changes = ["it holds a model that was not trained this way"]
        else:
            record = json.loads(self._record.read_bytes())
            if "format_version" not in record:
                record = from_version_1(record, inputs, self.cfg)
            changes = differences(record, inputs)
        if changes:
            listed = "\n  ".join(changes)
            raise InputError(
                f"{self.folder.path} is taken by another training:\n  {listed}\n"
                "Nothing was overwritten. Choose another output folder, or delete this one."
            )

    def detector(self, weights: str | None = None) -> Detector:
        """Return a detector for the finished model, or for other `weights` in its place."""
        cfg = changed(self.cfg, {"MODEL.WEIGHTS": weights or str(self.folder.weights)})
        return Detector(cfg, self.class_names)

    @property
    def detections(self) -> Path:
        """Return the file that holds the detections of the last evaluation."""
        return self.folder.path / "detections.npz"

    def evaluate(self, dataset: str, again: bool = False) -> dict[str, Any]:
        """Evaluate the finished model, unless scores for the same inputs are stored.

        Args:
            dataset: the name of a registered dataset.
            again: evaluate even if there are stored scores.

        Returns:
            The scores, as `Detector.evaluate` returns them.
        """
        detector = self.detector()
        inputs = evaluation_inputs(for_measuring(detector.cfg), self.class_names, dataset)
        path = self.folder.path / "evaluation.json"
        is_stored = path.is_file() and self.detections.is_file()
        stored = json.loads(path.read_bytes()) if is_stored else {}
        if not any_process(again or stored.get("inputs") != inputs):
            return stored["results"]
        results, detections = detector.evaluate(dataset, f"{self.title}: evaluating")
        if comm.is_main_process():
            detections[detections.scores >= STILL_DETECTED].save(self.detections)
            write_json(path, {"results": results, "inputs": inputs})
        return results
