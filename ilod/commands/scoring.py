"""Scoring the model that `train` or `add` has made, and picking its thresholds."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from detectron2.utils import comm

from ..checkpoint.model_folder import ModelFolder
from ..data.catalog import register
from ..data.identity import content_hashes
from ..data.readers.dataset import Record
from ..evaluation.detections import Detections, GroundTruth
from ..evaluation.matching import Matching
from ..evaluation.precision_recall import threshold_array, with_precision_recall
from ..experiment.results import Results, Scores, StepScores, best_supported
from ..predictor import Detector
from ..report.examples import save_examples

__all__ = ["ScoredSet", "calibrate", "pick_thresholds", "score"]


class ScoredSet(NamedTuple):
    """A model's scores on some labelled images, with the detections behind them."""

    scores: StepScores
    records: Sequence[Record]
    detections: Detections


def score(
    model: Detector, records: Sequence[Record], num_base: int, title: str, **step: Any
) -> ScoredSet:
    """Evaluate a model on some images.

    Args:
        model: the model to evaluate.
        records: dataset dicts. The annotations of classes beyond the model's are left out.
        num_base: the number of classes in the model's first step, which are the "old" ones.
        title: the name of the progress bar.
        **step: the "step", "new_classes" and "dataset" of the `StepScores`, and any "folder".
    """
    count = len(model.class_names)
    records = [
        x | {"annotations": [box for box in x["annotations"] if box["category_id"] < count]}
        for x in records
    ]
    metadata = {"num_base_classes": num_base, "ap_rule": model.cfg.ILOD.PROTOCOL.AP_RULE}
    register("ilod_scored", records.copy, model.class_names, **metadata)
    scores, detections = model.evaluate("ilod_scored", title)
    images = hashlib.sha256("".join(sorted(content_hashes(records))).encode()).hexdigest()[:16]
    return ScoredSet(StepScores(**step, images_hash=images, **scores), records, detections)


def pick_thresholds(sets: Sequence[Scores], earlier: Mapping[str, float]) -> dict[str, float]:
    """Give each class its best-F1 threshold on the dataset that has most of its objects.

    Args:
        sets: one model's scores on some datasets that it was not trained on.
        earlier: thresholds by class name. One stays if its class has too few objects here.
    """
    thresholds = dict(earlier)
    for name in sets[0].per_class if sets else ():
        scores = best_supported(sets, name)
        best = scores.per_class[name].best_threshold if scores else None
        if scores and best is not None and (scores.is_supported(name) or name not in earlier):
            thresholds[name] = best
    return thresholds


def calibrate(
    folder: ModelFolder, sets: Sequence[ScoredSet], earlier: Mapping[str, float], results: Results
) -> list[StepScores]:
    """Store a new model's thresholds in its folder, and show what it detects with them.

    Args:
        folder: the new model's.
        sets: its scores on each labelled dataset.
        earlier: the previous model's thresholds, by class name.
        results: gets the examples of the classes that were taught.

    Returns:
        The scores of `sets`, with precision, recall and confusion at the new thresholds.
    """
    thresholds = pick_thresholds([one.scores for one in sets], earlier)
    if comm.is_main_process():
        folder.save_thresholds(thresholds)
    steps, names = [], folder.class_names
    for scores, records, detections in sets:
        matching = Matching.of(detections, GroundTruth.of(records))
        restated = with_precision_recall(scores.as_dict(), matching, thresholds)
        steps.append(StepScores.model_validate(restated | {"thresholds": "picked here"}))
        all_scores = [one.scores for one in sets]
        shown = [x for x in results.taught_classes if best_supported(all_scores, x) is scores]
        deployed = matching.above(threshold_array(thresholds, names))
        examples = save_examples(folder.path, records, deployed, names, shown)
        results.examples = [*results.examples, *examples]
    return steps
