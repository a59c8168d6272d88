"""The trainings that a config stands for, checked before any of them starts."""

import os
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode

from ..config.keys import changed
from ..config.support import require_supported
from ..data.catalog import Source, register_split, registered_classes
from ..data.loaders import registered_records
from ..data.proposals.source import ProposalSource
from ..data.protocol import Protocol, ProtocolStep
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
    "with_proposals",
]

# The original ILOD is a method and a detector, so choosing it sets these.
FAST_RCNN = {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals", "MODEL.LOAD_PROPOSALS": True}
_CHOICES = {"ORDER": ("alphabetical", "id"), "AP_RULE": ("voc", "coco")}


def output_folder(cfg: CfgNode, template: str | None = None, method: str | None = None) -> Path:
    """Return OUTPUT_DIR or another `template`, with {method} and {seed} filled in."""
    path = (template or cfg.OUTPUT_DIR).replace("{method}", method or cfg.ILOD.METHOD)
    return Path(os.path.expanduser(path.replace("{seed}", str(cfg.SEED))))


def plan(cfg: CfgNode) -> list[Training]:
    """Register the datasets of a run, and list its trainings.

    Returns:
        A training for each step of ILOD.PROTOCOL or, without a protocol, one for DATASETS.
    """
    if cfg.ILOD.METHOD == "original_ilod":
        cfg = changed(cfg, FAST_RCNN)
    require_supported(cfg)
    get_method(cfg.ILOD.METHOD)
    settings = cfg.ILOD.PROTOCOL
    if not settings.INCREMENTS:
        return with_proposals([_single_training(cfg)])
    require_choices(cfg)
    Source.read.cache_clear()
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
        cfg = changed(cfg, _dense_caps(cfg, _split_records(source, settings.TEST_SPLIT)))
    trainings: list[Training] = []
    for step in protocol:
        trainings.append(
            _step_training(cfg, source, protocol, step, trainings[-1] if trainings else None)
        )
    return with_proposals(trainings, source)


def require_choices(cfg: CfgNode) -> None:
    """Check the keys of ILOD.PROTOCOL that take one of a few words."""
    for key, choices in _CHOICES.items():
        if (value := cfg.ILOD.PROTOCOL[key]) not in choices:
            raise InputError(
                f"ILOD.PROTOCOL.{key} is {value!r}, but must be {' or '.join(choices)}."
            )


def with_proposals(trainings: list[Training], source: Source | None = None) -> list[Training]:
    """Give the datasets of a Fast R-CNN their proposals. Other detectors are left alone.

    Args:
        trainings: their configs are replaced by ones that name the datasets with proposals.
        source: the protocol's dataset, if there is one. All steps then share a split's proposals.

    Returns:
        The same list.
    """
    cfg = trainings[0].cfg
    if not cfg.MODEL.LOAD_PROPOSALS:
        return trainings
    for mode in "TRAIN", "TEST":
        files = cfg.DATASETS[f"PROPOSAL_FILES_{mode}"]
        if source is None:
            loaders = [partial(registered_records, [name]) for name in cfg.DATASETS[mode]]
        else:
            loaders = [partial(_split_records, source, cfg.ILOD.PROTOCOL[f"{mode}_SPLIT"])]
        # Files go with datasets one to one, as in Detectron2. A single dataset takes them all.
        paired = [[x] for x in files] if len(files) == len(loaders) else [files] * len(loaders)
        sources = [ProposalSource(cfg, *pair) for pair in zip(paired, loaders, strict=True)]
        for training in trainings:
            names = map(ProposalSource.register, sources, training.cfg.DATASETS[mode])
            # With the files still named, Detectron2 would load them too, and run any code in them.
            values = {f"DATASETS.{mode}": tuple(names), f"DATASETS.PROPOSAL_FILES_{mode}": ()}
            training.cfg = changed(training.cfg, values)
    return trainings


def _dense_caps(cfg: CfgNode, records: list[Record]) -> dict[str, int]:
    """Return higher caps if an image has more objects than the model may detect."""
    dense = [x for x in records if len(x["annotations"]) > cfg.TEST.DETECTIONS_PER_IMAGE]
    return caps_for(cfg, dense)


def _split_records(source: Source, split: str) -> list[Record]:
    return list(source.read(split, masks=False).records)


def _single_training(cfg: CfgNode) -> Training:
    names = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    if not names:
        raise InputError("The config has no data: set ILOD.PROTOCOL.INCREMENTS, or DATASETS.")
    classes = list(map(registered_classes, names))
    for name, class_names in zip(names, classes, strict=True):
        if class_names != classes[0]:
            raise InputError(f"The datasets {names[0]!r} and {name!r} have different classes.")
    cfg = changed(cfg, {"OUTPUT_DIR": str(output_folder(cfg))})
    return Training(cfg.ILOD.METHOD, cfg, classes[0])


def _step_training(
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
