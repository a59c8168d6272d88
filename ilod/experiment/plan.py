"""The stages that a config stands for, checked before any of them starts."""

import os
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..config.keys import changed
from ..config.support import require_supported
from ..data.catalog import Source, read_split, register_split, registered_classes
from ..data.loaders import registered_records
from ..data.proposals.source import ProposalSource
from ..data.protocol import Protocol, ProtocolStep, is_ordinary
from ..data.readers.dataset import Record
from ..data.settings import caps_for
from ..engine.solver import for_increment
from ..errors import InputError
from ..methods import get_method
from .training import Training

__all__ = [
    "FAST_RCNN",
    "output_folder",
    "plan",
    "require_choices",
    "require_labels",
    "with_proposals",
]

# The original ILOD is a method and a detector, so choosing it sets these.
FAST_RCNN = {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals", "MODEL.LOAD_PROPOSALS": True}
_CHOICES = {"ORDER": ("alphabetical", "id"), "AP_RULE": ("voc", "coco")}


def output_folder(cfg: CfgNode, template: str | None = None, method: str | None = None) -> Path:
    """OUTPUT_DIR or another template, with {method} and {seed} filled in."""
    path = (template or cfg.OUTPUT_DIR).replace("{method}", method or cfg.ILOD.METHOD)
    return Path(os.path.expanduser(path.replace("{seed}", str(cfg.SEED))))


def plan(cfg: CfgNode) -> list[Training]:
    """A stage for each step of ILOD.PROTOCOL; without a protocol, one for DATASETS as they are."""
    if cfg.ILOD.METHOD == "original_ilod":
        cfg = changed(cfg, FAST_RCNN)
    require_supported(cfg)
    get_method(cfg.ILOD.METHOD)
    settings = cfg.ILOD.PROTOCOL
    if not settings.INCREMENTS:
        return with_proposals([_single_stage(cfg)])
    require_choices(cfg)
    read_split.cache_clear()
    source = Source.find(settings.DATASET)
    protocol = Protocol(
        settings.CLASSES or source.classes(settings.TRAIN_SPLIT, settings.ORDER),
        settings.INCREMENTS,
    )
    if not -1 <= cfg.ILOD.STEP < len(protocol):
        raise InputError(
            f"ILOD.STEP is {cfg.ILOD.STEP}, but {protocol.name} has steps 0 to {len(protocol) - 1}."
        )
    if not source.known_classes and cfg.TEST.DETECTIONS_PER_IMAGE == 100:  # Detectron2's default.
        cfg = changed(cfg, _dense_caps(cfg, _pictures(source, settings.TEST_SPLIT)))
    stages: list[Training] = []
    for step in protocol:
        stages.append(_stage(cfg, source, protocol, step, stages[-1] if stages else None))
    return with_proposals(stages, source)


def require_choices(cfg: CfgNode) -> None:
    """Check the keys of ILOD.PROTOCOL that take one of a few words."""
    for key, choices in _CHOICES.items():
        if (value := cfg.ILOD.PROTOCOL[key]) not in choices:
            raise InputError(
                f"ILOD.PROTOCOL.{key} is {value!r}, but must be {' or '.join(choices)}."
            )


def with_proposals(stages: list[Training], source: Source | None = None) -> list[Training]:
    """Give a Fast R-CNN's data sets their proposals. A protocol's steps share their split's."""
    cfg = stages[0].cfg
    if not cfg.MODEL.LOAD_PROPOSALS:
        return stages
    for phase in "TRAIN", "TEST":
        files = cfg.DATASETS[f"PROPOSAL_FILES_{phase}"]
        if source is None:
            pictures = [partial(registered_records, [name]) for name in cfg.DATASETS[phase]]
        else:
            pictures = [partial(_pictures, source, cfg.ILOD.PROTOCOL[f"{phase}_SPLIT"])]
        # Files go with data sets one to one, as in Detectron2; a lone data set takes them all.
        own = [[file] for file in files] if len(files) == len(pictures) else [files] * len(pictures)
        sources = [ProposalSource(cfg, *pair) for pair in zip(own, pictures, strict=True)]
        for stage in stages:
            names = map(ProposalSource.register, sources, stage.cfg.DATASETS[phase])
            # With the files still named, Detectron2 would load them too, and run any code in them.
            values = {f"DATASETS.{phase}": tuple(names), f"DATASETS.PROPOSAL_FILES_{phase}": ()}
            stage.cfg = changed(stage.cfg, values)
    return stages


def _dense_caps(cfg: CfgNode, records: list[Record]) -> dict[str, int]:
    """A protocol's config is meant as it is written, unless images have over 100 objects."""
    dense = [x for x in records if len(x["annotations"]) > cfg.TEST.DETECTIONS_PER_IMAGE]
    return caps_for(cfg, dense)


def _pictures(source: Source, split: str) -> list[Record]:
    return read_split(source.path, split).records


def _single_stage(cfg: CfgNode) -> Training:
    names = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    if not names:
        raise InputError("The config has no data: set ILOD.PROTOCOL.INCREMENTS, or DATASETS.")
    classes = list(map(registered_classes, names))
    for name, own in zip(names, classes, strict=True):
        if own != classes[0]:
            raise InputError(f"The data sets {names[0]!r} and {name!r} have different classes.")
    cfg = changed(cfg, {"OUTPUT_DIR": str(output_folder(cfg))})
    return Training(cfg.ILOD.METHOD, cfg, classes[0])


def _stage(
    cfg: CfgNode, source: Source, protocol: Protocol, step: ProtocolStep, previous: Training | None
) -> Training:
    settings, method = cfg.ILOD.PROTOCOL, cfg.ILOD.METHOD
    joint = previous is not None and get_method(method).joint
    register = partial(register_split, source, protocol, step, ap_rule=settings.AP_RULE)
    values = {
        "DATASETS.TRAIN": (register(settings.TRAIN_SPLIT, "joint" if joint else "train"),),
        "DATASETS.TEST": (register(settings.TEST_SPLIT, "test"),),
        "MODEL.ROI_HEADS.NUM_CLASSES": len(step.classes),
        "OUTPUT_DIR": str(output_folder(cfg) / f"step{step.index}"),
    }
    if previous is None:
        template = cfg.ILOD.BASE_DIR or f"{cfg.OUTPUT_DIR}/step0"
        base = "base_fast_rcnn" if cfg.MODEL.LOAD_PROPOSALS else "base"
        values |= {
            "OUTPUT_DIR": str(output_folder(cfg, template, base)),
            "ILOD.METHOD": "finetune",
        }
    elif not joint:
        values["MODEL.WEIGHTS"] = str(previous.folder.weights)
        cfg = for_increment(cfg)
    title = f"Step {step.index} ({'base' if previous is None else method})"
    return Training(title, changed(cfg, values), list(step.classes), base=previous is None)


def require_labels(stage: Training, known: int) -> None:
    """Check that the classes after the first `known` have boxes."""
    records = [record for name in stage.cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name)]
    seen = {
        box["category_id"] for x in records for box in x.get("annotations", ()) if is_ordinary(box)
    }
    if absent := [name for i, name in enumerate(stage.class_names) if i >= known and i not in seen]:
        raise InputError(
            f"{', '.join(stage.cfg.DATASETS.TRAIN)} has no box to learn "
            f"{', '.join(map(repr, absent))} from."
        )
