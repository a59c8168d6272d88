"""`ilod train`: a first detector from pretrained weights, and the helpers that `add` shares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.model_folder import ModelFolder
from ..config.honoured import require_honoured
from ..config.keys import changed
from ..config.loading import import_user_code
from ..errors import InputError
from ..experiment.history import inherit, model_id
from ..experiment.locks import locked
from ..experiment.plan import require_choices
from ..experiment.results import Results
from ..experiment.training import Training
from ..report.verdict import verdict
from .gates import require_levels, shortfalls
from .recipes import for_training
from .run import publish
from .scoring import calibrate, score
from .training_data import TrainingData, prepare_training_data

__all__ = ["AP_RULE", "as_settings", "conclude", "describe", "require_own_folder", "train"]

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
    min_ap: float | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Train a first detector.

    Args:
        data: a VOC, COCO or YOLO dataset.
        out: the model folder to create. It must not hold another model.
        classes: the classes to learn, in this order; by default all that have a box.
        preset: the detector and its recipe: "frozen", which is the default, "small" or "base".
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        iters: the number of iterations; by default it follows the amount of data.
        seed: the random seed for the training and the held-out share.
        resume: continue an interrupted training.
        min_ap: the AP50 that the classes must reach, in percent.
        settings: config keys and values in turn, such as ["SOLVER.BASE_LR", 0.001].

    Returns:
        The contents of results.json, whose "shortfalls" say how `min_ap` is missed. The "verdict"
        and the paths of that "file" and of any "report" are added.
    """
    require_levels(min_ap=min_ap)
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
        results = describe(training, prepared)
        if prepared.val:
            step = {"step": 0, "new_classes": prepared.new, "dataset": "validation", "folder": "."}
            scored = score(
                training.detector(), prepared.val, len(prepared.new), "Evaluating", **step
            )
            [scores] = calibrate(training.folder, [scored], {}, results)
            results.steps = [scores.without_unsupported_means()]
        return conclude(out, results, min_ap)


def describe(training: Training, prepared: TrainingData) -> Results:
    """Return the results of a finished training, with the earlier steps' scores but not its own."""
    cfg = training.cfg
    previous = None if training.base else ModelFolder.of(cfg.MODEL.WEIGHTS)
    lineage, history = inherit(previous.path) if previous else ([], [])
    return Results(
        method=None if training.base else cfg.ILOD.METHOD,
        seed=cfg.SEED,
        device=cfg.MODEL.DEVICE,
        class_names=training.class_names,
        steps=[],
        new_classes=prepared.new,
        known_classes=prepared.known,
        lineage=[*lineage, model_id(training.folder.weights)],
        history=history,
    )


def conclude(
    out: Path, results: Results, min_ap: float | None, min_retention: float | None = None
) -> dict[str, Any]:
    """Hold the results against the levels and publish them. Return them with their "verdict"."""
    results.shortfalls = shortfalls(results, min_ap, min_retention)
    return publish(out, results) | {"verdict": verdict(results, str(out))}


def as_settings(settings: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """Append to a list of config keys and values those `options` that are not None."""
    return [*settings, *(x for pair in options.items() if pair[1] is not None for x in pair)]


def require_own_folder(out: str | Path) -> Path:
    """Return `out` as a path. Raise unless it is new, empty or a training's folder."""
    out = Path(out).expanduser()
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / Training.RECORD).is_file()):
        raise InputError(f"{out} already holds other files. Choose a new or empty folder.")
    return out
