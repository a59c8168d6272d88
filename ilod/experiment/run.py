"""Running a config: every step of its protocol, each student becoming the next teacher."""

import os
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.model_folder import require_compatible
from ..checkpoint.weights import classes_in
from ..data.loaders import registered_records
from ..errors import InputError
from ..evaluation.detections import Detections, GroundTruth
from ..evaluation.results import with_forgetting
from ..evaluation.retention import Comparison
from ..methods import get_method
from ..report.images import save_regressions
from ..utils.paths import portable
from .locks import locked
from .plan import output_folder, plan
from .preflight import preflight
from .provenance import identity
from .results import publish
from .training import Training

__all__ = ["run"]


def run(cfg: CfgNode, *, resume: bool = False, eval_only: bool = False) -> dict[str, Any]:
    """Train and evaluate what `cfg` describes. Returns the results, which it also saves as JSON."""
    stages = plan(cfg)
    known = classes_in(cfg.MODEL.WEIGHTS)
    given = _given_stage(cfg, stages, known, eval_only)
    if eval_only and given is not None:
        return _evaluate_given(cfg, stages, given)

    chosen = cfg.ILOD.STEP if cfg.ILOD.PROTOCOL.INCREMENTS else -1
    indices = range(given or 0, len(stages))
    to_train = [i for i in indices if not eval_only and i != given and chosen in (-1, i)]
    preflight(cfg, stages, to_train)

    with locked(output_folder(cfg)):
        return _carry_out(cfg, stages, given, to_train, resume, eval_only)


def _carry_out(
    cfg: CfgNode,
    stages: list[Training],
    given: int | None,
    to_train: list[int],
    resume: bool,
    eval_only: bool,
) -> dict[str, Any]:
    has_protocol, rows = bool(cfg.ILOD.PROTOCOL.INCREMENTS), []
    chosen = cfg.ILOD.STEP if has_protocol else -1
    for index in range(given or 0, len(stages)):
        stage, trained = stages[index], False
        if index == given:
            stage.adopt(cfg.MODEL.WEIGHTS)
        elif index in to_train:
            trained = stage.train(resume)
        elif not _stands(cfg, stage, index, chosen, eval_only):
            continue
        if has_protocol and index == 0:
            _link(output_folder(cfg) / "step0", stage.folder.path)
        for dataset in stage.cfg.DATASETS.TEST:
            again = eval_only and chosen in (-1, index)
            folder = {"folder": f"step{index}" if has_protocol else "."}
            rows.append(_row(stages, index, dataset) | folder | stage.evaluate(dataset, again))
        rows = with_forgetting(rows) if has_protocol else rows
        if trained and index > 0:  # Until then the folder's results may be another method's.
            _publish(cfg, stages, rows)
    if eval_only and not rows:
        raise InputError(f"{output_folder(cfg)} holds no finished model to evaluate.")
    return _publish(cfg, stages, rows)


def _stands(cfg: CfgNode, stage: Training, index: int, chosen: int, eval_only: bool) -> bool:
    """Whether a step that this run does not train has a model that belongs among its results."""
    if stage.folder.finished:
        stage.require_same(identity(stage.cfg, stage.class_names, stage.has_teacher))
        return True
    is_teacher = index == chosen - 1 and not get_method(cfg.ILOD.METHOD).joint
    if index == chosen if eval_only else is_teacher:
        raise InputError(f"{stage.folder.path} holds no finished model. Train step {index} first.")
    return False


def _given_stage(
    cfg: CfgNode, stages: list[Training], known: int | None, eval_only: bool
) -> int | None:
    """A detector in MODEL.WEIGHTS stands for the protocol's step with that number of classes."""
    if known is None or not (eval_only or cfg.ILOD.PROTOCOL.INCREMENTS):
        return None
    counts = [len(stage.class_names) for stage in stages]
    if known not in counts:
        raise InputError(
            f"{cfg.MODEL.WEIGHTS} has {known} classes, "
            f"but the config's models have {' or '.join(map(str, counts))}."
        )
    index = counts.index(known)
    if cfg.ILOD.STEP >= 0 and (index != cfg.ILOD.STEP if eval_only else index > cfg.ILOD.STEP):
        raise InputError(
            f"{cfg.MODEL.WEIGHTS} has the {known} classes of step {index}, "
            f"so it cannot serve for ILOD.STEP {cfg.ILOD.STEP}."
        )
    if not eval_only and get_method(cfg.ILOD.METHOD).joint:
        raise InputError(f"{cfg.ILOD.METHOD} starts from ImageNet weights, not from a detector's.")
    return index


def _evaluate_given(cfg: CfgNode, stages: list[Training], index: int) -> dict[str, Any]:
    stage, weights = stages[index], cfg.MODEL.WEIGHTS
    require_compatible(weights, stage.cfg, stage.class_names)
    detector = stage.detector(weights)
    rows = [
        _row(stages, index, dataset)
        | {"weights": portable(weights)}
        | detector.evaluate(dataset, "Evaluating")[0]
        for dataset in stage.cfg.DATASETS.TEST
    ]
    return publish(
        output_folder(cfg), {"method": None, "seed": None, "steps": rows}, "given_weights_results"
    )


def _row(stages: list[Training], index: int, dataset: str) -> dict[str, Any]:
    known = len(stages[index - 1].class_names) if index else 0
    return {"step": index, "new_classes": stages[index].class_names[known:], "dataset": dataset}


def _link(link: Path, target: Path) -> None:
    """Make a shared base visible among a method's steps."""
    if comm.is_main_process() and not link.exists() and not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()), True)


def _publish(cfg: CfgNode, stages: list[Training], rows: list[dict[str, Any]]) -> dict[str, Any]:
    out = output_folder(cfg)
    results = {"method": cfg.ILOD.METHOD, "seed": cfg.SEED, "steps": rows}
    if rows and rows[0]["step"] < rows[-1]["step"] and comm.is_main_process():
        first, last = (stages[rows[end]["step"]] for end in (0, -1))
        records = registered_records(last.cfg.DATASETS.TEST)
        before, after = Detections.load(first.detections), Detections.load(last.detections)
        comparison = Comparison.of(
            before, after, GroundTruth.of(records), True, len(first.class_names)
        )
        results["regressions"] = save_regressions(out, records, comparison, last.class_names)
    return publish(out, results)
