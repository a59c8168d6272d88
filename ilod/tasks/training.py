"""`ilod train`: a first detector from ImageNet weights. Also what `add` has in common with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..engine.locks import locked
from ..engine.publish import publish
from ..engine.stage import Stage
from ..errors import InputError
from ..settings import changed
from .lesson import Lesson, prepare_lesson
from .recipes import for_training

__all__ = ["as_settings", "lesson_stage", "outcome", "require_own_folder", "train"]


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
    """Train a detector into the model folder `out`, and return its results."""
    out = require_own_folder(out)
    cfg = for_training(preset, as_settings(settings, {"SOLVER.MAX_ITER": iters, "SEED": seed}))
    lesson = prepare_lesson(data, classes=classes, val=val, seed=cfg.SEED)
    lesson.announce()
    stage = lesson_stage(
        "Training", changed(cfg, {"ILOD.METHOD": "finetune"}), lesson, out, base=True
    )
    row = {"step": 0, "new_classes": lesson.new, "dataset": "validation", "folder": "."}
    with locked(out):
        stage.train(resume, prepare=lambda: lesson.save_split(stage.folder.split))
        rows = [row | stage.evaluate(stage.cfg.DATASETS.TEST[0])] if lesson.val else []
        return publish(out, outcome(stage, None) | {"steps": rows})


def outcome(stage: Stage, method: str | None) -> dict[str, Any]:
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
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / Stage.RECORD).is_file()):
        raise InputError(f"{out} already holds other files. Choose a new or empty folder.")
    return out


def lesson_stage(title: str, cfg: CfgNode, lesson: Lesson, out: Path, **options: Any) -> Stage:
    train, val = lesson.register(out)
    values = {
        "DATASETS.TRAIN": (train,),
        "DATASETS.TEST": (val,),
        "MODEL.ROI_HEADS.NUM_CLASSES": len(lesson.class_names),
        "OUTPUT_DIR": str(out),
    }
    return Stage(title, changed(cfg, values), lesson.class_names, **options)
