"""Detectron2's DefaultTrainer around the batched training step."""

import copy
import logging
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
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

from ..checkpoint.model_folder import ModelFolder, history
from ..checkpoint.weights import write_tensors
from ..config.honoured import for_measuring
from ..config.keys import changed
from ..data.catalog import get_records, put
from ..data.identity import content_hash
from ..data.loaders import DetectionLoader, TrainLoader, build_train_loader, registered_records
from ..data.protocol import is_ordinary
from ..data.seen import Seen, seen_by
from ..errors import InputError
from ..evaluation.coco import build_evaluator
from ..evaluation.evaluator import IncrementalEvaluator
from ..methods import Completion, Method
from ..methods.prototypes import Prototypes, collect_prototypes
from ..modeling.meta_arch import build_incremental, training_classes
from ..utils.console import track
from ..utils.devices import on_device
from . import solver
from .checkpointer import Checkpointer
from .computation import describe_computation
from .hooks import SaveOnSignal
from .launch import broadcast_model
from .monitor import LossMonitor
from .update import Update
from .writers import default_writers

__all__ = ["IncrementalTrainer"]

logger = logging.getLogger(__name__)


class IncrementalTrainer(DefaultTrainer):
    """Trains one step, from MODEL.WEIGHTS on DATASETS.TRAIN, and makes OUTPUT_DIR a model folder.

    Use it as a `DefaultTrainer`: override any `build_*` method, and register any hooks.

    Args:
        cfg: the training's config.
        deployed: the config to save with the model, if that is not `cfg`.

    Attributes:
        computation: the first lines of the log, which say how the training computes and why.
    """

    iter: int
    start_iter: int

    def __init__(self, cfg: CfgNode, deployed: CfgNode | None = None) -> None:
        if cfg.SOLVER.MAX_ITER < 1:
            raise InputError("SOLVER.MAX_ITER must be at least 1.")
        self._folder = ModelFolder(Path(cfg.OUTPUT_DIR))
        if self._folder.holds(cfg.MODEL.WEIGHTS):
            raise InputError(
                f"OUTPUT_DIR holds MODEL.WEIGHTS, {cfg.MODEL.WEIGHTS}. Choose another."
            )
        data = {"DATASETS": cfg.DATASETS, "OUTPUT_DIR": cfg.OUTPUT_DIR}
        self._deployed = changed(deployed or cfg, data)
        # As DefaultTrainer's constructor, but with no DistributedDataParallel and no AMPTrainer.
        TrainerBase.__init__(self)
        if not logging.getLogger("detectron2").isEnabledFor(logging.INFO):
            setup_logger()
        if not logger.isEnabledFor(logging.INFO):
            setup_logger(name="ilod")
        cfg = self.auto_scale_workers(solver.scheduled(cfg), comm.get_world_size())
        model: Any = self.build_model(for_measuring(cfg))  # It detects only to be evaluated.
        broadcast_model(model)
        self.computation = describe_computation(model)
        for line in self.computation:
            logger.info(line)
        self.cfg = cfg = _with_extra_records(cfg, model.method)
        optimizer = self.build_optimizer(cfg, model)
        self._trainer = SimpleTrainer(model, self.build_train_loader(cfg), optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, cfg.OUTPUT_DIR, trainer=weakref.proxy(self))
        self.max_iter = cfg.SOLVER.MAX_ITER
        self._seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self._read_ahead: deque[list[dict]] = deque()
        self.register_hooks(self.build_hooks())

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from the last checkpoint, if `resume`. The model already has MODEL.WEIGHTS."""
        if resume and self.checkpointer.has_checkpoint():
            self.checkpointer.load(self.checkpointer.get_checkpoint_file())
            self.start_iter = self.iter + 1

    def before_train(self) -> None:
        """Prepare the loader and the method. A training that has already ended is only finished."""
        if isinstance(self.data_loader, TrainLoader):
            self.data_loader.seed, self.data_loader.start = self._seed, self.start_iter
        self._seen_before, self._monitor = seen_by(self.cfg.MODEL.WEIGHTS), LossMonitor()
        self._update = Update(self.model, self.optimizer, self.cfg.ILOD.SOLVER.CLIP_NORM)
        with on_device(self.model.device):
            self.model.method.before_train(self)
        broadcast_model(self.model)  # Each process's method has seen other images.
        self.register_hooks([SaveOnSignal()])
        super().before_train()
        if self.start_iter >= self.max_iter:  # It may have been stopped among its last saves.
            self.iter = self.start_iter - 1
            if Path(self.checkpointer.get_checkpoint_file()).stem != "model_final":
                self.checkpointer.save("model_final", iteration=self.iter)
            self._finish_folder()

    def run_step(self) -> None:
        """Run one iteration."""
        assert self.model.training, "The model was left in eval mode."
        self._trainer.iter = self.iter
        self._seed_for(self.iter)
        start = time.perf_counter()
        inputs = self.model.method.prepare_batch(self._next_batch())
        self.storage.put_scalar("data_time", time.perf_counter() - start)
        at_an_end = self.iter in (self.start_iter, self.max_iter - 1)
        self._monitor.add(self.storage, self._update(inputs), wait=at_an_end)
        self.model.method.after_iteration(self)

    def _seed_for(self, iteration: int) -> None:
        """Let samples depend on the iteration alone, so that a resume needs no random state."""
        device = self.model.device
        key = [self._seed, comm.get_rank(), abs(iteration), 1 + (iteration < 0)]
        on_gpu = device.type == "cuda"
        random = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        random.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))

    def _next_batch(self) -> list[dict]:
        if self._read_ahead:
            return self._read_ahead.popleft()
        return _identified(next(self._trainer._data_loader_iter))

    def first_batches(self, count: int) -> Iterator[list[dict]]:
        """Yield the training's first batches, none of which is lost to it.

        From ilod's own loader they are the same after a resume. Any other loader is read ahead,
        since a second iterator over Detectron2's would upset the first.
        """
        self._seed_for(-1)
        if is_own := isinstance(self.data_loader, TrainLoader):
            batches: Any = copy.copy(self.data_loader)
            batches.start = 0
        else:
            batches = map(_identified, self._trainer._data_loader_iter)
        for _, inputs in zip(track(range(count), "Surveying", brief=True), batches, strict=False):
            if not is_own:
                self._read_ahead.append(inputs)
            yield inputs

    def after_step(self) -> None:
        """Run the hooks and, after the last iteration, complete the model folder."""
        last = self.iter == self.max_iter - 1
        if last:
            self.model.method.after_train(self)
            self._save_memories()
        super().after_step()
        if last:
            self._finish_folder()

    def _save_memories(self) -> None:
        """Write the prototypes, and whatever the method leaves for the next step."""
        if not comm.is_main_process():
            return
        if memory := self.model.method.memory():
            write_tensors(self._folder.method_memory, memory)
        if count := min(self.cfg.ILOD.PROTOTYPE_BATCHES, self.max_iter):
            batches = islice(iter(self._next_batch, None), count)
            if isinstance(method := self.model.method, Completion):
                earlier, relabelled = method.rehearsal.kept, method.rehearsal.relabelled
            else:
                earlier, relabelled = Prototypes.of(self.cfg.MODEL.WEIGHTS), set()
            if prototypes := collect_prototypes(self.model, batches, earlier, relabelled):
                prototypes.save(self._folder.prototypes)

    def _finish_folder(self) -> None:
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
        (self._seen_before | Seen.of(self._training_files())).save(self._folder)
        self._folder.describe(self._deployed, names, steps)

    def _training_files(self) -> list[str]:
        """A user's own loader may have unregistered datasets, or images that are not files."""
        takes_all = not self.cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        return [
            str(record["file_name"])
            for record in _training_records(self.cfg)
            if Path(record.get("file_name", "")).is_file()
            and (takes_all or any(map(is_ordinary, record.get("annotations", [{}]))))
        ]

    def state_dict(self) -> dict[str, Any]:
        """Add the optimizer's state, which Detectron2 0.6 omits, until the model is finished."""
        state = TrainerBase.state_dict(self) | {"seed": self._seed}
        if self.iter + 1 < self.max_iter:
            state["_trainer"] = {"iteration": self.iter, "optimizer": self.optimizer.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        TrainerBase.load_state_dict(self, state)
        self._seed = state.get("seed", self._seed)
        if "_trainer" in state:
            self.optimizer.load_state_dict(state["_trainer"]["optimizer"])

    def build_writers(self) -> list[EventWriter]:
        """Build Detectron2's writers, in a form that names its file when a disk is full."""
        return default_writers(self.cfg.OUTPUT_DIR, self.max_iter)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        """Build an `IncrementalRCNN` that starts from MODEL.WEIGHTS."""
        return build_incremental(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> Optimizer:
        """Build the optimizer that ILOD.SOLVER.OPTIMIZER names."""
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Optimizer) -> Any:
        """Build Detectron2's scheduler, or the one of ILOD.SOLVER.DECAY_SHARE."""
        return solver.build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[list[dict]]:
        """Build an endless loader of DATASETS.TRAIN."""
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[list[dict]]:
        """Build a loader that passes once over a registered dataset, in batches."""
        return DetectionLoader(cfg, registered_records([dataset_name]))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> IncrementalEvaluator:
        """Build the evaluator for the AP rule of a registered dataset."""
        return build_evaluator(dataset_name)


def _identified(inputs: list[dict]) -> list[dict]:
    """Give each input dict its "identity", which a user's own loader does not."""
    for item in inputs:
        if "identity" not in item and Path(item.get("file_name", "")).is_file():
            item["identity"] = content_hash(item["file_name"])
    return inputs


def _training_records(cfg: CfgNode) -> list[dict]:
    return [
        x
        for name in cfg.DATASETS.TRAIN
        if name in DatasetCatalog
        for x in get_records(name, cfg.MODEL.MASK_ON)
    ]


def _with_extra_records(cfg: CfgNode, method: Method) -> CfgNode:
    """Register what the method adds to the data as one more training set, which any loader sees."""
    if type(method).extra_records is Method.extra_records:  # It is not worth reading the records.
        return cfg
    if not (extra := method.extra_records(_training_records(cfg))):
        return cfg
    name = f"{'+'.join(cfg.DATASETS.TRAIN)}_{cfg.ILOD.METHOD}_extra"
    put(name, lambda: extra, {"thing_classes": training_classes(cfg)})
    return changed(cfg, {"DATASETS.TRAIN": (*cfg.DATASETS.TRAIN, name)})
