"""Checking the data of every step before the first one trains."""

import logging

from detectron2.config import CfgNode

from ..data.catalog import Source
from ..data.images import require_readable
from ..data.loaders import registered_records
from ..data.protocol import is_ordinary
from ..data.readers.dataset import Record
from ..engine.solver import scheduled
from ..errors import InputError
from ..utils.console import say
from .training import Training

__all__ = ["preflight"]

logger = logging.getLogger(__name__)


def preflight(cfg: CfgNode, trainings: list[Training], to_train: list[int]) -> None:
    """Show what each unfinished step will train on, and check its data.

    Args:
        cfg: the config of the run.
        trainings: the result of `plan` for it.
        to_train: the indices of the steps that this run is asked to train.

    Raises:
        InputError: if an image is missing or damaged, or a new class has no box to learn from.
    """
    protocol = cfg.ILOD.PROTOCOL
    # Only the file names are kept, since the annotations of all steps together can be large.
    test_records = registered_records(trainings[-1].cfg.DATASETS.TEST, cfg.MODEL.MASK_ON)
    files = [record["file_name"] for record in test_records]
    unfinished = [index for index in to_train if not trainings[index].folder.finished]
    for index in unfinished:
        num_old = len(trainings[index - 1].class_names) if index else 0
        files += _check_step(trainings[index], num_old if protocol.INCREMENTS else None)
    if not unfinished:
        return
    if protocol.INCREMENTS:
        source = Source.find(protocol.DATASET)
        for split in protocol.TRAIN_SPLIT, protocol.TEST_SPLIT:
            if problems := source.read(split, masks=cfg.MODEL.MASK_ON).problems:
                message = "%s, %s: %d problems, such as %s"
                logger.warning(message, source.path, split, len(problems), problems[0])
    require_readable([{"file_name": file} for file in files])


def _check_step(training: Training, num_old: int | None) -> list[str]:
    """Check and show one step, and return its image files. `num_old` is None with no protocol."""
    solver = scheduled(training.cfg).SOLVER
    records = registered_records(training.cfg.DATASETS.TRAIN, training.cfg.MODEL.MASK_ON)
    if num_old is not None:
        _require_boxes(training, records, num_old)
    say(
        f"{training.title}: {len(training.class_names)} classes, {len(records)} images, "
        f"{solver.MAX_ITER} iterations of {solver.IMS_PER_BATCH} at learning rate "
        f"{solver.BASE_LR:g}"
    )
    return [record["file_name"] for record in records]


def _require_boxes(training: Training, records: list[Record], num_old: int) -> None:
    """Check that every class after the first `num_old` has a box in the training records."""
    boxes = (box for record in records for box in record.get("annotations", ()))
    present = {box["category_id"] for box in boxes if is_ordinary(box)}
    if absent := [
        x for i, x in enumerate(training.class_names) if i >= num_old and i not in present
    ]:
        raise InputError(
            f"{', '.join(training.cfg.DATASETS.TRAIN)} has no box to learn "
            f"{', '.join(map(repr, absent))} from."
        )
