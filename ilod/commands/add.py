"""`ilod add`: teach a trained detector the classes of a data set, and measure what it forgot."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.model_files import find_model
from ..config.honoured import require_honoured
from ..config.keys import changed
from ..config.loading import import_user_code, override
from ..data.seen import seen_by
from ..engine.launch import any_process
from ..errors import InputError
from ..experiment.locks import locked
from ..experiment.plan import require_choices
from ..experiment.results import publish
from ..methods import get_method
from ..predictor import Detector
from ..utils.console import say
from ..utils.files import write_json
from .comparison import JudgedSet, judge, read_check, sets_to_judge
from .name_check import review
from .recipes import for_adding
from .train import AP_RULE, as_settings, following, lesson_stage, outcome, require_own_folder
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
    method: str | None = None,
    rename: Mapping[str, str] | None = None,
    check: Sequence[str | Path] = (),
    val: str | Path | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Add the classes of a dataset to a trained detector.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        data: a VOC, COCO or YOLO dataset that is annotated for the new classes.
        out: the model folder to create. It must not hold another model.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's, as a list or a file.
        classes: those whose labels to use; by default all.
        method: one of `ilod.methods`.
        rename: new names for the data's classes, by their own.
        check: datasets or folders of images that show the old classes. They are not trained on.
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        iters: the number of iterations; by default it follows the amount of data.
        seed: for the training and the held-out share.
        resume: go on with an interrupted training.
        settings: config keys and values in turn.

    Returns:
        The contents of results.json: AP by class, and the retention of the old detections.
    """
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
    if get_method(cfg.ILOD.METHOD).joint:
        raise InputError(f"{cfg.ILOD.METHOD} needs the old data too. With that, use `ilod train`.")
    if cfg.ILOD.METHOD == "original_ilod" and not cfg.MODEL.LOAD_PROPOSALS:
        raise InputError(
            f"original_ilod is for a Fast R-CNN on fixed proposals, but {model} has an RPN. "
            "--method ilod applies the same distillation to it."
        )

    seen = seen_by(files.cfg.MODEL.WEIGHTS)
    checks = {str(path): read_check(path, rename or {}) for path in check}
    lesson = prepare_training_data(
        data,
        old_classes=files.class_names,
        classes=classes,
        val=val,
        rename=rename,
        withheld=list(checks.values()),
        seen=seen,
        seed=cfg.SEED,
    )
    lesson.announce()

    sets = sets_to_judge(lesson, checks, seen)
    values = following(cfg, lesson, data, settings, may_grow=False)
    cfg, deployed = changed(cfg, values), changed(files.cfg, values)
    override(deployed, settings)
    stage = lesson_stage(f"Training ({cfg.ILOD.METHOD})", cfg, lesson, out, deployed=deployed)
    # What the old model finds at its own input size is what the new one must keep.
    old = Detector(changed(cfg, {"INPUT": files.cfg.INPUT}), files.class_names)

    def prepare() -> None:
        lesson.save_split(stage.folder.split)
        for note in review(old, lesson, out / "old_model.jpg"):
            logger.warning("%s", note)
        old.release()

    with locked(out):
        trained = stage.train(resume, prepare)
        if sets or lesson.trial is None:
            verdict = judge(old, stage.detector(), sets, out)
        else:
            verdict = _judge_by_trial(old, cfg, lesson.trial, out, again=trained)
        return publish(out, outcome(stage, cfg.ILOD.METHOD) | verdict)


def _judge_by_trial(
    old: Detector, cfg: CfgNode, trial: TrainingData, out: Path, again: bool
) -> dict[str, Any]:
    """Retention on a model's own training images would flatter it.

    So where every image was trained on, a second model is trained without some, measured on those,
    and deleted.
    """
    stored, folder = out / "trial.json", out / ".trial"
    if not any_process(again or not stored.is_file()):
        return json.loads(stored.read_bytes())
    say(f"Training once more without {len(trial.val)} images, to measure retention on those.")
    stage = lesson_stage("Trial", changed(cfg, {"ILOD.PROTOTYPE_BATCHES": 0}), trial, folder)
    stage.train(resume=True)
    held = JudgedSet("held-out images", trial.val, trial.labelled, scored=False)
    verdict = judge(old, stage.detector(), [held], out)
    verdict["retention"]["trial"] = True
    comm.synchronize()
    if comm.is_main_process():
        write_json(stored, verdict)
        shutil.rmtree(folder)
    return verdict
