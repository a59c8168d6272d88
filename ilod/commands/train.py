"""`ilod train`: a first detector from ImageNet weights, and the helpers that `add` shares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.honoured import require_honoured
from ..config.keys import changed
from ..config.loading import import_user_code
from ..errors import InputError
from ..experiment.locks import locked
from ..experiment.plan import require_choices
from ..experiment.results import Results, StepScores
from ..experiment.training import Training
from .recipes import for_training
from .run import publish
from .training_data import prepare_training_data

__all__ = ["AP_RULE", "as_settings", "describe", "require_own_folder", "train"]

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
        classes: the classes to learn, in this order; by default all that have a box.
        preset: the detector and its recipe: "frozen", "small" or "base".
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        iters: the number of iterations; by default it follows the amount of data.
        seed: the random seed for the training and the held-out share.
        resume: continue an interrupted training.
        settings: config keys and values in turn, such as ["SOLVER.BASE_LR", 0.001].

    Returns:
        The contents of results.json, with the paths of that "file" and of any "report".
    """
    out = require_own_folder(out)
    settings = as_settings(settings, {"SOLVER.MAX_ITER": iters, "SEED": seed})
    import_user_code(settings)
    cfg = for_training(preset, [*AP_RULE, *settings])
    require_honoured("train", settings[::2], cfg)
    require_choices(cfg)
    prepared = prepare_training_data(data, classes=classes, val=val, seed=cfg.SEED)
    prepared.announce()
    values = prepared.needed_settings(cfg, data, settings, may_grow=True)
    cfg = changed(cfg, values | {"ILOD.METHOD": "finetune"})
    training = prepared.training("Training", cfg, out, base=True)
    with locked(out):
        training.train(resume, prepare=lambda: prepared.save_split(training.folder.split))
        results = describe(training)
        if prepared.val:
            scores = training.evaluate(training.cfg.DATASETS.TEST[0])
            scores["folder"] = "."
            step = StepScores(step=0, new_classes=prepared.new, dataset="validation", **scores)
            results.steps = [step.without_unsupported_means()]
        return publish(out, results)


def describe(training: Training) -> Results:
    """Return the results of a training, as yet without any scores."""
    cfg, names = training.cfg, training.class_names
    method = None if training.base else cfg.ILOD.METHOD
    return Results(
        method=method, seed=cfg.SEED, device=cfg.MODEL.DEVICE, class_names=names, steps=[]
    )


def as_settings(settings: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """Append to a list of config keys and values those `options` that are not None."""
    return [*settings, *(x for pair in options.items() if pair[1] is not None for x in pair)]


def require_own_folder(out: str | Path) -> Path:
    """Return `out` as a path. Raise unless it is new, empty or a training's folder."""
    out = Path(out).expanduser()
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / Training.RECORD).is_file()):
        raise InputError(f"{out} already holds other files. Choose a new or empty folder.")
    return out
