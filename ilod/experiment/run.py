"""Running a config: every step of its protocol, each student becoming the next teacher."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.model_folder import require_compatible
from ..checkpoint.weights import classes_in
from ..errors import InputError
from ..methods import get_method
from ..utils.paths import portable
from .locks import locked
from .plan import output_folder, plan
from .preflight import preflight
from .provenance import identity
from .results import Results, StepScores, add_forgetting
from .training import Training

__all__ = ["run"]


def _save(folder: Path, results: Results, trainings: list[Training]) -> dict[str, Any]:
    return results.save(folder / "results.json")


def run(
    cfg: CfgNode,
    *,
    resume: bool = False,
    eval_only: bool = False,
    publish: Callable[[Path, Results, list[Training]], dict[str, Any]] = _save,
) -> dict[str, Any]:
    """Train and evaluate every step that a config describes.

    Args:
        cfg: the config, with or without an ILOD.PROTOCOL.
        resume: continue an interrupted training. Finished steps are skipped in any case.
        eval_only: train nothing, and evaluate the finished steps or MODEL.WEIGHTS.
        publish: saves the results so far, after each trained step and at the end. It is given the
            run's folder, the results, and the trainings that they are of.

    Returns:
        What `publish` returns: by default the contents of results.json, and its path as "file".
    """
    trainings, out = plan(cfg), output_folder(cfg)
    given = _given_step(cfg, trainings, eval_only)
    if eval_only and given is not None:
        return _evaluate_given(cfg, trainings, given)

    has_protocol = bool(cfg.ILOD.PROTOCOL.INCREMENTS)
    chosen = cfg.ILOD.STEP if has_protocol else -1  # -1 stands for every step.
    indices = range(given or 0, len(trainings))
    to_train = [i for i in indices if not eval_only and i != given and chosen in (-1, i)]
    preflight(cfg, trainings, to_train)

    results, evaluated = Results(method=cfg.ILOD.METHOD, seed=cfg.SEED, steps=[]), []
    with locked(out):
        for index in indices:
            training, trained = trainings[index], False
            if index == given:
                training.adopt(cfg.MODEL.WEIGHTS)
            elif index in to_train:
                trained = training.train(resume)
            elif not _has_model(cfg, training, index, chosen, eval_only):
                continue
            for dataset in training.cfg.DATASETS.TEST:
                scores = training.evaluate(dataset, again=eval_only and chosen in (-1, index))
                scores["folder"] = f"step{index}" if has_protocol else "."
                results.steps.append(_step_scores(trainings, index, dataset, scores))
            evaluated.append(training)
            if has_protocol:
                add_forgetting(results.steps)
                if index == 0:
                    _link(out / "step0", training.folder.path)
            if trained and index > 0:  # Until then the folder's results may be another method's.
                publish(out, results, evaluated)
        if eval_only and not results.steps:
            raise InputError(f"{out} holds no finished model to evaluate.")
        return publish(out, results, evaluated)


def _step_scores(trainings: list[Training], index: int, dataset: str, scores: dict) -> StepScores:
    num_old = len(trainings[index - 1].class_names) if index else 0
    new_classes = trainings[index].class_names[num_old:]
    return StepScores(step=index, new_classes=new_classes, dataset=dataset, **scores)


def _evaluate_given(cfg: CfgNode, trainings: list[Training], index: int) -> dict[str, Any]:
    training, weights = trainings[index], cfg.MODEL.WEIGHTS
    require_compatible(weights, training.cfg, training.class_names)
    detector, results = training.detector(weights), Results(method=None, seed=None, steps=[])
    for dataset in training.cfg.DATASETS.TEST:
        scores = detector.evaluate(dataset, "Evaluating")[0] | {"weights": portable(weights)}
        results.steps.append(_step_scores(trainings, index, dataset, scores))
    return results.save(output_folder(cfg) / "given_weights_results.json")


def _has_model(cfg: CfgNode, training: Training, index: int, chosen: int, eval_only: bool) -> bool:
    """Return whether a step that is not to be trained has a model. Raise if one is needed."""
    if training.folder.finished:
        training.require_same(identity(training.cfg, training.class_names, training.has_teacher))
        return True
    is_teacher = index == chosen - 1 and not get_method(cfg.ILOD.METHOD).joint
    if index == chosen if eval_only else is_teacher:
        raise InputError(
            f"{training.folder.path} holds no finished model. Train step {index} first."
        )
    return False


def _given_step(cfg: CfgNode, trainings: list[Training], eval_only: bool) -> int | None:
    """Return the step that MODEL.WEIGHTS stands for: the one with as many classes as it has."""
    num_classes = classes_in(cfg.MODEL.WEIGHTS)
    if num_classes is None or not (eval_only or cfg.ILOD.PROTOCOL.INCREMENTS):
        return None
    counts = [len(training.class_names) for training in trainings]
    if num_classes not in counts:
        raise InputError(
            f"{cfg.MODEL.WEIGHTS} has {num_classes} classes, "
            f"but the config's models have {' or '.join(map(str, counts))}."
        )
    index = counts.index(num_classes)
    if cfg.ILOD.STEP >= 0 and (index != cfg.ILOD.STEP if eval_only else index > cfg.ILOD.STEP):
        raise InputError(
            f"{cfg.MODEL.WEIGHTS} has the {num_classes} classes of step {index}, "
            f"so it cannot serve for ILOD.STEP {cfg.ILOD.STEP}."
        )
    if not eval_only and get_method(cfg.ILOD.METHOD).joint:
        raise InputError(f"{cfg.ILOD.METHOD} starts from ImageNet weights, not from a detector's.")
    return index


def _link(link: Path, target: Path) -> None:
    """Make a shared base visible among a method's steps."""
    if comm.is_main_process() and not link.exists() and not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()), True)
