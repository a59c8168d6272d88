"""Detectron2's DefaultTrainer around the batched step."""

import logging
import time
import weakref
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, SimpleTrainer, TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn
from torch.optim import Optimizer

from ..data.loaders import DetectionLoader, TrainLoader, build_train_loader, registered_records
from ..data.protocol import is_ordinary
from ..data.seen import Seen
from ..detector import for_measuring
from ..errors import InputError
from ..evaluation.coco import build_evaluator
from ..evaluation.evaluator import IncrementalEvaluator
from ..model_folder import ModelFolder, history, seen_by
from ..prototypes import Prototypes, collect_prototypes
from ..rcnn import build_incremental, training_classes
from ..settings import changed
from . import solver
from .checkpointer import Checkpointer
from .interruption import SaveOnSignal
from .launch import broadcast_model
from .monitor import LossMonitor
from .update import Update
from .writers import default_writers

__all__ = ["IncrementalTrainer"]


class IncrementalTrainer(DefaultTrainer):
    """Trains one step, from MODEL.WEIGHTS on DATASETS.TRAIN, and makes OUTPUT_DIR a model folder.

    Use it as a `DefaultTrainer`: override any `build_*` method, and register any hooks.
    """

    iter: int
    start_iter: int

    def __init__(self, cfg: CfgNode, deployed: CfgNode | None = None) -> None:
        """`deployed` is the config to save with the model, if not the one that trains it."""
        if cfg.SOLVER.MAX_ITER < 1:
            raise InputError("SOLVER.MAX_ITER must be at least 1.")
        self._folder = ModelFolder(Path(cfg.OUTPUT_DIR))
        if self._folder.holds(cfg.MODEL.WEIGHTS):
            raise InputError(
                f"OUTPUT_DIR holds MODEL.WEIGHTS, {cfg.MODEL.WEIGHTS}. Choose another."
            )
        data = {"DATASETS": cfg.DATASETS, "OUTPUT_DIR": cfg.OUTPUT_DIR}
        self._deployed = changed(deployed or cfg, data)
        cfg = solver.scheduled(cfg)
        # As DefaultTrainer's constructor, but with no DistributedDataParallel and no AMPTrainer.
        TrainerBase.__init__(self)
        if not logging.getLogger("detectron2").isEnabledFor(logging.INFO):
            setup_logger()
        self.cfg = cfg = self.auto_scale_workers(cfg, comm.get_world_size())
        self._seen_before = seen_by(cfg.MODEL.WEIGHTS)
        model = self.build_model(for_measuring(cfg))  # It detects only to be evaluated.
        broadcast_model(model)
        optimizer = self.build_optimizer(cfg, model)
        self._trainer = SimpleTrainer(model, self.build_train_loader(cfg), optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, cfg.OUTPUT_DIR, trainer=weakref.proxy(self))
        self.max_iter = cfg.SOLVER.MAX_ITER
        self._seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self.register_hooks(self.build_hooks())

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from the last checkpoint, if asked. The model was built with MODEL.WEIGHTS."""
        if resume and self.checkpointer.has_checkpoint():
            self.checkpointer.load(self.checkpointer.get_checkpoint_file())
            self.start_iter = self.iter + 1

    def before_train(self) -> None:
        if isinstance(self.data_loader, TrainLoader):
            self.data_loader.seed, self.data_loader.start = self._seed, self.start_iter
        self._monitor = LossMonitor()
        self._update = Update(self.model, self.optimizer, self.cfg.ILOD.SOLVER.CLIP_NORM)
        self.model.method.before_train(self)
        self.register_hooks([SaveOnSignal()])
        super().before_train()
        if self.start_iter >= self.max_iter:  # It may have been stopped among its last saves.
            self.iter = self.start_iter - 1
            if Path(self.checkpointer.get_checkpoint_file()).stem != "model_final":
                self.checkpointer.save("model_final", iteration=self.iter)
            self._describe()

    def run_step(self) -> None:
        assert self.model.training, "The model was left in eval mode."
        self._trainer.iter = self.iter
        # Samples depend on the iteration alone, so a resume needs no process's random state.
        device, key = self.model.device, [self._seed, comm.get_rank(), self.iter, 1]
        random = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        random.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        start = time.perf_counter()
        inputs = next(self._trainer._data_loader_iter)
        self.storage.put_scalar("data_time", time.perf_counter() - start)
        at_an_end = self.iter in (self.start_iter, self.max_iter - 1)
        self._monitor.add(self.storage, self._update(inputs), wait=at_an_end)

    def after_step(self) -> None:
        last = self.iter == self.max_iter - 1
        if last:
            self.model.method.after_train(self)
            self._save_prototypes()
        super().after_step()
        if last:
            self._describe()

    def _save_prototypes(self) -> None:
        if comm.is_main_process() and self.cfg.ILOD.PROTOTYPE_BATCHES:
            count = min(self.cfg.ILOD.PROTOTYPE_BATCHES, self.max_iter)
            batches = islice(self._trainer._data_loader_iter, count)
            if found := collect_prototypes(
                self.model, batches, Prototypes.of(self.cfg.MODEL.WEIGHTS)
            ):
                found.save(self._folder.prototypes)

    def _describe(self) -> None:
        if not comm.is_main_process():
            return
        student, cfg = self.model, self.cfg
        count, known = student.roi_heads.num_classes, student.num_old_classes
        names = list(training_classes(cfg) or map(str, range(count)))
        step = {
            "method": cfg.ILOD.METHOD if known or student.method.joint else "base",
            "new_classes": names[known:],
            "iterations": self.max_iter,
            "batch_size": cfg.SOLVER.IMS_PER_BATCH,
            "learning_rate": cfg.SOLVER.BASE_LR,
            "seed": cfg.SEED,
        }
        steps = [*history(cfg.MODEL.WEIGHTS, names[:known]), step]
        seen = self._seen_before | Seen.of(self._training_files())
        self._folder.describe(self._deployed, names, steps, seen)

    def _training_files(self) -> list[str]:
        """A user's own loader may have unregistered datasets, or images that are not files."""
        takes_all = not self.cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        return [
            str(record["file_name"])
            for name in self.cfg.DATASETS.TRAIN
            for record in (DatasetCatalog.get(name) if name in DatasetCatalog else ())
            if Path(record.get("file_name", "")).is_file()
            and (takes_all or any(map(is_ordinary, record.get("annotations", [{}]))))
        ]

    def state_dict(self) -> dict[str, Any]:
        """Detectron2 0.6 leaves the optimizer out. The finished model needs none."""
        state = TrainerBase.state_dict(self) | {"seed": self._seed}
        if self.iter + 1 < self.max_iter:
            state["_trainer"] = {"iteration": self.iter, "optimizer": self.optimizer.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        self._seed = state.get("seed", self._seed)
        if "_trainer" in state:
            self.optimizer.load_state_dict(state["_trainer"]["optimizer"])

    def build_writers(self) -> list[EventWriter]:
        """Build Detectron2's writers, in a form that names its file when a disk is full."""
        return default_writers(self.cfg.OUTPUT_DIR, self.max_iter)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_incremental(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> Optimizer:
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Optimizer) -> Any:
        return solver.build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[list[dict]]:
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[list[dict]]:
        return DetectionLoader(cfg, registered_records([dataset_name]))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> IncrementalEvaluator:
        return build_evaluator(dataset_name)
