"""The stages that a config stands for, checked before any of them starts."""

import os
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..data.catalog import Source, read_split, register_split
from ..data.protocol import Protocol, ProtocolStep, is_ordinary
from ..errors import InputError
from ..methods import get_method
from ..modeling.support import require_supported
from ..settings import changed
from .solver import for_increment
from .stage import Stage

__all__ = ["output_folder", "plan", "require_labels"]


def output_folder(cfg: CfgNode, template: str | None = None, method: str | None = None) -> Path:
    """OUTPUT_DIR or another template, with {method} and {seed} filled in."""
    path = (template or cfg.OUTPUT_DIR).replace("{method}", method or cfg.ILOD.METHOD)
    return Path(os.path.expanduser(path.replace("{seed}", str(cfg.SEED))))


def plan(cfg: CfgNode) -> list[Stage]:
    """A stage for each step of ILOD.PROTOCOL; without a protocol, one for DATASETS as they are."""
    require_supported(cfg)
    get_method(cfg.ILOD.METHOD)
    settings = cfg.ILOD.PROTOCOL
    if not settings.INCREMENTS:
        return [_single_stage(cfg)]
    read_split.cache_clear()
    source = Source.find(settings.DATASET)
    protocol = Protocol(
        settings.CLASSES or source.classes(settings.TRAIN_SPLIT), settings.INCREMENTS
    )
    if not -1 <= cfg.ILOD.STEP < len(protocol):
        raise InputError(
            f"ILOD.STEP is {cfg.ILOD.STEP}, but {protocol.name} has steps 0 to {len(protocol) - 1}."
        )
    stages: list[Stage] = []
    for step in protocol:
        stages.append(_stage(cfg, source, protocol, step, stages[-1] if stages else None))
    return stages


def _single_stage(cfg: CfgNode) -> Stage:
    names = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    if not names:
        raise InputError("The config has no data: set ILOD.PROTOCOL.INCREMENTS, or DATASETS.")
    classes = [MetadataCatalog.get(name).get("thing_classes") for name in names]
    for name, own in zip(names, classes, strict=True):
        if name not in DatasetCatalog or not own:
            raise InputError(
                f"No data set {name!r} with `thing_classes` is registered. "
                "ILOD.IMPORTS can name a file that registers it."
            )
        if list(own) != list(classes[0]):
            raise InputError(f"The data sets {names[0]!r} and {name!r} have different classes.")
    cfg = changed(cfg, {"OUTPUT_DIR": str(output_folder(cfg))})
    return Stage(cfg.ILOD.METHOD, cfg, list(classes[0]))


def _stage(
    cfg: CfgNode, source: Source, protocol: Protocol, step: ProtocolStep, previous: Stage | None
) -> Stage:
    settings, method = cfg.ILOD.PROTOCOL, cfg.ILOD.METHOD
    joint = previous is not None and get_method(method).joint
    split = settings.TRAIN_SPLIT
    values = {
        "DATASETS.TRAIN": (
            register_split(source, protocol, step, split, "joint" if joint else "train"),
        ),
        "DATASETS.TEST": (register_split(source, protocol, step, settings.TEST_SPLIT, "test"),),
        "MODEL.ROI_HEADS.NUM_CLASSES": len(step.classes),
        "OUTPUT_DIR": str(output_folder(cfg) / f"step{step.index}"),
    }
    if previous is None:
        template = cfg.ILOD.BASE_DIR or f"{cfg.OUTPUT_DIR}/step0"
        values |= {
            "OUTPUT_DIR": str(output_folder(cfg, template, "base")),
            "ILOD.METHOD": "finetune",
        }
    elif not joint:
        values["MODEL.WEIGHTS"] = str(previous.folder.weights)
        cfg = for_increment(cfg)
    title = f"Step {step.index} ({'base' if previous is None else method})"
    return Stage(title, changed(cfg, values), list(step.classes), base=previous is None)


def require_labels(stage: Stage, known: int) -> int:
    """Check that the classes after the first `known` have boxes, and count the pictures."""
    records = [record for name in stage.cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name)]
    seen = {
        box["category_id"] for x in records for box in x.get("annotations", ()) if is_ordinary(box)
    }
    if absent := [name for i, name in enumerate(stage.class_names) if i >= known and i not in seen]:
        raise InputError(
            f"{', '.join(stage.cfg.DATASETS.TRAIN) or 'DATASETS.TRAIN'} has no box to learn "
            f"{', '.join(map(repr, absent))} from."
        )
    return len(records)
