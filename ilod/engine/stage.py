"""One model's training and evaluation, each done once and never over another's files."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from ..console import logging_to, say, track
from ..errors import InputError
from ..evaluation.results import as_row
from ..files import write_json, write_text
from ..methods import get_method
from ..model_folder import ModelFolder
from ..settings import changed, differences
from .checkpointer import detector_state, save_checkpoint
from .progress import ProgressHook
from .provenance import evaluation_inputs, training_inputs
from .trainer import IncrementalTrainer

__all__ = ["Stage", "detection_config", "evaluate"]

logger = logging.getLogger(__name__)


def detection_config(cfg: CfgNode, weights: str | Path, num_classes: int) -> CfgNode:
    """The config that builds exactly these weights' detector, with no teacher."""
    return changed(
        cfg,
        {
            "MODEL.WEIGHTS": str(weights),
            "MODEL.ROI_HEADS.NUM_CLASSES": num_classes,
            "DATASETS.TRAIN": (),
            "ILOD.METHOD": "finetune",
        },
    )


def evaluate(cfg: CfgNode, dataset: str, title: str) -> dict[str, Any]:
    """The results of a `detection_config`'s model on a registered data set."""
    model = IncrementalTrainer.build_model(cfg)
    batches = track(IncrementalTrainer.build_test_loader(cfg, dataset), title)
    results = inference_on_dataset(model, batches, IncrementalTrainer.build_evaluator(cfg, dataset))
    return comm.all_gather(as_row(results) if results else None)[0]


@dataclass
class Stage:
    """The training that `cfg` describes, whose model goes to OUTPUT_DIR."""

    title: str
    cfg: CfgNode
    class_names: list[str]
    base: bool = False  # It has no teacher, so the method plays no part.

    @property
    def folder(self) -> ModelFolder:
        return ModelFolder(Path(self.cfg.OUTPUT_DIR))

    @property
    def has_teacher(self) -> bool:
        return not self.base and not get_method(self.cfg.ILOD.METHOD).joint

    @property
    def _record(self) -> Path:
        return self.folder.path / "training.json"

    def train(self, resume: bool = False) -> bool:
        """Train, unless this very training has finished before. Returns whether it trained."""
        if not self._begin(training_inputs(self.cfg, self.class_names, self.base), resume):
            return False
        cfg = self.cfg
        if cfg.TEST.EVAL_PERIOD <= 0:  # The finished model is evaluated from its folder.
            cfg = changed(cfg, {"DATASETS.TEST": ()})
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        with logging_to(self.folder.path / "log.txt"):
            trainer = IncrementalTrainer(cfg)
            trainer.resume_or_load(resume)
            if comm.is_main_process():
                trainer.register_hooks([ProgressHook(self.title)])
            trainer.train()
        if comm.is_main_process():
            for name in "last_checkpoint", "model_" + "[0-9]" * 7 + ".pth":
                for checkpoint in self.folder.path.glob(name):
                    checkpoint.unlink()
        comm.synchronize()
        return True

    def adopt(self, weights: str) -> None:
        """Take a trained detector for this stage's result."""
        cfg = changed(self.cfg, {"MODEL.WEIGHTS": weights})
        model = IncrementalTrainer.build_model(changed(cfg, {"ILOD.METHOD": "finetune"}))
        inputs = training_inputs(changed(cfg, {"DATASETS.TRAIN": ()}), self.class_names, True)
        inputs = {key: inputs[key] for key in ("the class order", "MODEL.WEIGHTS")}
        source = ModelFolder.of(weights)
        is_own = source is not None and source.path.resolve() == self.folder.path.resolve()
        if not is_own and self._begin(inputs, False) and comm.is_main_process():
            save_checkpoint(self.folder.weights, {"model": detector_state(model)})
            given = [{"method": "given", "new_classes": self.class_names}]
            self.folder.describe(cfg, self.class_names, source.steps if source else given)
        comm.synchronize()

    def _begin(self, inputs: dict[str, Any], resume: bool) -> bool:
        """Claim the folder, and say whether there is anything left to do."""
        folder = self.folder
        started = folder.finished or any(folder.path.glob("*.pth"))
        if started:
            self.require_same(inputs)
            if folder.finished:
                say(f"{self.title}: already in {folder.path}")
                return False
            if not resume:
                raise InputError(
                    f"{folder.path} holds an unfinished training. Pass --resume to go on with it, "
                    "or delete the folder to start again."
                )
        comm.synchronize()
        if comm.is_main_process():
            write_json(self._record, inputs)
            write_text(folder.path / "training.yaml", self.cfg.dump())
        return True

    def require_same(self, inputs: dict[str, Any]) -> None:
        """Raise if the folder's model was trained with other values for any of `inputs`."""
        if not self._record.is_file():
            changes = ["it holds a model that was not trained this way"]
        else:
            changes = differences(json.loads(self._record.read_bytes()), inputs)
        if changes:
            raise InputError(
                f"{self.folder.path} is taken by another training:\n  "
                + "\n  ".join(changes)
                + "\n"
                "Nothing was overwritten. Choose another output folder, or delete this one."
            )

    def evaluate(self, dataset: str, again: bool = False) -> dict[str, Any]:
        """The finished model's results, stored for as long as nothing that decides them changes."""
        cfg = detection_config(self.cfg, self.folder.weights, len(self.class_names))
        inputs = evaluation_inputs(cfg, self.class_names, dataset)
        path = self.folder.path / "evaluation.json"
        stored = json.loads(path.read_bytes()) if path.is_file() else {}
        comm.synchronize()
        if stored.get("inputs") == inputs and not again:
            return stored["results"]
        results = evaluate(cfg, dataset, f"{self.title}: evaluating")
        if comm.is_main_process():
            write_json(path, {"results": results, "inputs": inputs})
        return results
