"""`ilod train`: a first detector from ImageNet weights. Also what `add` has in common with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config.honoured import require_honoured
from ..config.keys import changed
from ..config.loading import import_user_code
from ..data.settings import caps_for, size_for
from ..errors import InputError
from ..evaluation.results import without_thin_means
from ..experiment.locks import locked
from ..experiment.plan import require_choices, with_proposals
from ..experiment.results import publish
from ..experiment.training import Training
from .recipes import for_training
from .training_data import TrainingData, prepare_training_data

__all__ = [
    "AP_RULE",
    "as_settings",
    "following",
    "lesson_stage",
    "outcome",
    "require_own_folder",
    "train",
]

AP_RULE = "ILOD.PROTOCOL.AP_RULE", "coco"  # On users' data, unless their settings name another.


def train(
    data: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    preset: str | None = None,
    val: str | Path | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Train a first detector.

    Args:
        data: a VOC, COCO or YOLO dataset.
        out: the model folder to create. It must not hold another model.
        classes: those to learn, in this order; by default all that have a box.
        preset: the recipe; by default one that suits the machine.
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        iters: the number of iterations; by default it follows the amount of data.
        seed: for the training and the held-out share.
        resume: go on with an interrupted training.
        settings: config keys and values in turn.

    Returns:
        The contents of results.json.
    """
    out = require_own_folder(out)
    settings = as_settings(settings, {"SOLVER.MAX_ITER": iters, "SEED": seed})
    import_user_code(settings)
    cfg = for_training(preset, [*AP_RULE, *settings])
    require_honoured("train", settings[::2], cfg)
    require_choices(cfg)
    lesson = prepare_training_data(data, classes=classes, val=val, seed=cfg.SEED)
    lesson.announce()
    cfg = changed(cfg, following(cfg, lesson, data, settings, may_grow=True))
    stage = lesson_stage(
        "Training", changed(cfg, {"ILOD.METHOD": "finetune"}), lesson, out, base=True
    )
    row = {"step": 0, "new_classes": lesson.new, "dataset": "validation", "folder": "."}
    with locked(out):
        stage.train(resume, prepare=lambda: lesson.save_split(stage.folder.split))
        rows = [row | stage.evaluate(stage.cfg.DATASETS.TEST[0])] if lesson.val else []
        return publish(out, outcome(stage, None) | {"steps": list(map(without_thin_means, rows))})


def following(
    cfg: CfgNode, lesson: TrainingData, data: str | Path, settings: Sequence[Any], may_grow: bool
) -> dict[str, Any]:
    """Return the values that the data calls for, other than those in the user's `settings`."""
    size = size_for(cfg, lesson.train, lesson.class_names, str(data), settings[::2], may_grow)
    return size | caps_for(cfg, [*lesson.train, *lesson.val], settings[::2])


def outcome(stage: Training, method: str | None) -> dict[str, Any]:
    """Return the entries of results.json that describe a training."""
    cfg = stage.cfg
    return {
        "method": method,
        "seed": cfg.SEED,
        "device": cfg.MODEL.DEVICE,
        "class_names": stage.class_names,
    }


def as_settings(settings: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """KEY, VALUE pairs, with those of the options that are set."""
    return [*settings, *(x for pair in options.items() if pair[1] is not None for x in pair)]


def require_own_folder(out: str | Path) -> Path:
    out = Path(out).expanduser()
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / Training.RECORD).is_file()):
        raise InputError(f"{out} already holds other files. Choose a new or empty folder.")
    return out


def lesson_stage(
    title: str, cfg: CfgNode, lesson: TrainingData, out: Path, **options: Any
) -> Training:
    """Register a lesson's datasets, and return the stage that trains on them into `out`."""
    train, val = lesson.register(out, cfg.ILOD.PROTOCOL.AP_RULE)
    values = {
        "DATASETS.TRAIN": (train,),
        "DATASETS.TEST": (val,),
        "MODEL.ROI_HEADS.NUM_CLASSES": len(lesson.class_names),
        "OUTPUT_DIR": str(out),
    }
    return with_proposals([Training(title, changed(cfg, values), lesson.class_names, **options)])[0]
