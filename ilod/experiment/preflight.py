"""Checking the data of every step before the first one trains."""

import logging

from detectron2.config import CfgNode

from ..data.catalog import Source, read_split
from ..data.images import require_readable
from ..data.loaders import registered_records
from ..engine.solver import scheduled
from ..utils.console import say
from .plan import require_labels
from .training import Training

__all__ = ["preflight"]

logger = logging.getLogger(__name__)


def preflight(cfg: CfgNode, stages: list[Training], to_train: list[int]) -> None:
    """Find what is wrong with any step's data before the first step trains, and show the plan."""
    pictures_used = registered_records(stages[-1].cfg.DATASETS.TEST)
    lines = []
    for index in (index for index in to_train if not stages[index].folder.finished):
        stage, solver = stages[index], scheduled(stages[index].cfg).SOLVER
        pictures_used += (pictures := registered_records(stage.cfg.DATASETS.TRAIN))
        if cfg.ILOD.PROTOCOL.INCREMENTS:
            require_labels(stage, len(stages[index - 1].class_names) if index else 0)
        lines.append(
            f"{stage.title}: {len(stage.class_names)} classes, {len(pictures)} pictures, "
            f"{solver.MAX_ITER} iterations of {solver.IMS_PER_BATCH} at rate {solver.BASE_LR:g}"
        )
    if (settings := cfg.ILOD.PROTOCOL).INCREMENTS and lines:
        path = Source.find(settings.DATASET).path
        for split in settings.TRAIN_SPLIT, settings.TEST_SPLIT:
            if problems := read_split(path, split).problems:
                logger.warning(
                    "%s, %s: %d problems, such as %s", path, split, len(problems), problems[0]
                )
    if lines:
        require_readable(pictures_used)
    for line in lines:
        say(line)
