"""`ilod run` and train_net.py: run a protocol, and report on it after every step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..data.loaders import registered_records
from ..evaluation.detections import Detections, GroundTruth
from ..evaluation.matching import Matching
from ..evaluation.precision_recall import threshold_array
from ..evaluation.retention import Comparison
from ..experiment.results import Results
from ..experiment.run import run
from ..experiment.training import Training
from ..report.examples import save_examples
from ..report.images import save_regressions
from ..report.page import write_report
from ..utils.ownership import OwnFiles

__all__ = ["publish", "run_and_report"]


def run_and_report(cfg: CfgNode, resume: bool = False, eval_only: bool = False) -> dict[str, Any]:
    """Do as `experiment.run.run` does, and keep a report.html beside the results."""
    return run(cfg, resume=resume, eval_only=eval_only, publish=publish)


def publish(folder: Path, results: Results, trainings: Sequence[Training] = ()) -> dict[str, Any]:
    """Save results.json and report.html. A file whose name is taken gets a numbered name.

    Args:
        folder: the run's folder.
        results: what to save. Without any scores there is no page.
        trainings: a protocol's evaluated steps. The images that changed most between the first
            and the last are drawn for the page, and so are examples of the last step's classes.

    Returns:
        The contents of results.json, with the paths of that "file" and of any "report".
    """
    if len(trainings) > 1 and comm.is_main_process():
        first, last = trainings[0], trainings[-1]
        records = registered_records(last.cfg.DATASETS.TEST)
        before, after = Detections.load(first.detections), Detections.load(last.detections)
        ground_truth, num_old = GroundTruth.of(records), len(first.class_names)
        comparison = Comparison.of(before, after, ground_truth, labelled=True, num_old=num_old)
        results.regressions = save_regressions(folder, records, comparison, last.class_names)
        names = last.class_names
        matching = Matching.of(after, ground_truth).above(threshold_array({}, names))
        results.examples = save_examples(folder, records, matching, names, results.taught_classes)
    saved = results.save(folder / "results.json")
    if results.steps:
        saved["report"] = str(OwnFiles().free_name(folder / "report.html"))
        if comm.is_main_process():
            write_report([Path(saved["file"])], Path(saved["report"]))
    return saved
