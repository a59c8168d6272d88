"""`ilod add`: teach a trained detector the classes of a dataset, and measure what it forgot."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.model_files import find_model
from ..checkpoint.model_folder import ModelFolder
from ..config.honoured import require_honoured
from ..config.keys import changed
from ..config.loading import import_user_code, override
from ..data.seen import seen_by
from ..engine.launch import any_process
from ..errors import InputError
from ..experiment.locks import locked
from ..experiment.plan import require_choices
from ..experiment.results import Results
from ..methods import get_method
from ..predictor import Detector
from ..utils.console import say
from .comparison import ComparisonSet, compare_models, comparison_sets, read_check
from .first_look import FirstLook
from .gates import require_levels
from .recipes import for_adding, for_few_images
from .replay import with_replay
from .train import AP_RULE, as_settings, conclude, describe, require_own_folder
from .training_data import TrainingData, prepare_training_data

__all__ = ["add"]

logger = logging.getLogger(__name__)


def add(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    complete: Sequence[str] = (),
    partial: Sequence[str] = (),
    replay: Sequence[str | Path] = (),
    method: str | None = None,
    rename: Mapping[str, str] | None = None,
    check: Sequence[str | Path] = (),
    val: str | Path | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    min_ap: float | None = None,
    min_retention: float | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Add the classes of a dataset to a trained detector.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        data: a VOC, COCO or YOLO dataset that is annotated for the new classes.
        out: the model folder to create. It must not hold another model.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        classes: the classes whose annotations to use; by default all that have a box.
        complete: classes of which `data` has no unlabelled object, though it may have no box of
            them either. By default these are the classes that have a box. With this argument,
            `data` may be a plain folder of images.
        partial: classes of which only some objects are labelled.
        replay: datasets or folders of images of the earlier classes, to train on as well.
        method: the name of a registered method; by default "completion".
        rename: new names for the data's classes, such as {"automobile": "car"}.
        check: datasets or folders of images of the earlier classes. They are not trained on.
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        iters: the number of iterations; by default it follows the amount of data.
        seed: the random seed for the training and the held-out share.
        resume: continue an interrupted training.
        min_ap: the AP50 that the added classes must reach, in percent.
        min_retention: the retention that the earlier classes must keep, in percent.
        settings: config keys and values in turn, such as ["SOLVER.BASE_LR", 0.001].

    Returns:
        The contents of results.json: AP by class, the retention of the earlier detections, and
        the "shortfalls" from the two levels, which raise no error. The "verdict" and the paths of
        that "file" and of any "report" are added.
    """
    require_levels(min_ap=min_ap, min_retention=min_retention)
    settings = as_settings(
        settings, {"SOLVER.MAX_ITER": iters, "SEED": seed, "ILOD.METHOD": method}
    )
    import_user_code(settings)
    files = find_model(model, config, class_names)
    if any(Path(out).expanduser().resolve() == path.resolve().parent for path in files.paths):
        raise InputError(f"{out} holds the model that is to be extended. Choose another folder.")
    out, cfg = require_own_folder(out), for_adding(files.cfg, [*AP_RULE, *settings])
    require_honoured("add", settings[::2], cfg)
    require_choices(cfg)
    if (complete or partial or replay) and not get_method(cfg.ILOD.METHOD).partial_labels:
        raise InputError(
            f"{cfg.ILOD.METHOD} cannot honour --complete, --partial or --replay, as it takes "
            "every unlabelled object for background. The default method can."
        )
    if not 0 < cfg.ILOD.REPLAY_SHARE < 1:
        raise InputError("ILOD.REPLAY_SHARE must be between 0 and 1.")
    if get_method(cfg.ILOD.METHOD).joint:
        raise InputError(f"{cfg.ILOD.METHOD} needs the old data too. With that, use `ilod train`.")
    if cfg.ILOD.METHOD == "original_ilod" and not cfg.MODEL.LOAD_PROPOSALS:
        raise InputError(
            f"original_ilod is for a Fast R-CNN on fixed proposals, but {model} has an RPN. "
            "--method ilod applies the same distillation to it."
        )

    seen = seen_by(files.cfg.MODEL.WEIGHTS)
    checks = {str(path): read_check(path, rename or {}) for path in check}
    prepared = prepare_training_data(
        data,
        old_classes=files.class_names,
        classes=classes,
        complete=complete,
        partial=partial,
        val=val,
        rename=rename,
        withheld=list(checks.values()),
        seen=seen,
        seed=cfg.SEED,
    )
    prepared = with_replay(prepared, replay, list(checks.values()), rename or {}, partial)
    sets = comparison_sets(prepared, checks, seen)
    values = prepared.needed_settings(cfg, data, settings, may_grow=False)
    cfg, deployed = changed(cfg, values), changed(files.cfg, values)
    override(deployed, settings)
    cfg = for_few_images(cfg, sum(bool(x["annotations"]) for x in prepared.train), settings)
    training = prepared.training(f"Training ({cfg.ILOD.METHOD})", cfg, out, deployed=deployed)
    # What the old model detects at its own input size is what the new one must keep.
    old = Detector(changed(cfg, {"INPUT": files.cfg.INPUT}), files.class_names)
    look = FirstLook.of(old, prepared)
    old.release()
    for note in look.warnings(is_checked=bool(checks)):
        logger.warning("%s", note)
    prepared.announce()

    def prepare() -> None:
        prepared.save_split(training.folder.split)
        look.draw(out / "old_model.jpg")

    with locked(out):
        trained = training.train(resume, prepare)
        results = describe(training, prepared)
        results.look_alikes, results.replayed = look.look_alikes(), len(prepared.replayed)
        if sets or prepared.trial is None:
            compare_models(old, training.detector(), sets, results, training.folder)
        else:
            results = _compare_trial(old, cfg, prepared.trial, results, out, again=trained)
        return conclude(out, results, min_ap, min_retention)


def _compare_trial(
    old: Detector, cfg: CfgNode, trial: TrainingData, results: Results, out: Path, again: bool
) -> Results:
    """Measure retention when every image was trained on, which would flatter the saved model.

    A second model is trained without some of the images, measured on those, and deleted.
    """
    stored, folder = out / "trial.json", out / ".trial"
    if not any_process(again or not stored.is_file()):
        earlier = Results.load(stored)
        results.retention, results.regressions = earlier.retention, earlier.regressions
        return results
    say(f"Training once more without {len(trial.val)} images, to measure retention on those.")
    training = trial.training("Trial", changed(cfg, {"ILOD.PROTOTYPE_BATCHES": 0}), folder)
    training.train(resume=True)
    held_out = ComparisonSet("held-out images", trial.val, trial.labelled, scored=False)
    compare_models(old, training.detector(), [held_out], results, ModelFolder(out), trial=True)
    comm.synchronize()
    results.save(stored)
    if comm.is_main_process():
        shutil.rmtree(folder)
    return results
