"""`ilod analyze`: what a step's missing labels do to the RPN (section 4)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config.loading import load_config
from ...data import Dataset, class_key, find_splits, load_dataset
from ...data.loaders import DetectionLoader
from ...data.protocol import is_ordinary, relabel, spread, training_records
from ...data.readers.dataset import Record
from ...data.summary import load_training_labels
from ...errors import InputError
from ...evaluation.recall import proposal_recall
from ...predictor import Detector
from ...utils.console import track
from ...utils.files import replacing, write_json
from ..datasets import require_classes
from .anchors import AnchorLabeller, totals
from .figure import anchor_figure

__all__ = ["analyze"]

PAPER = "configs/recipes/paper.yaml"


def analyze(
    data: str | Path,
    *,
    out: str | Path,
    new: Sequence[str] | None = None,
    old: Sequence[str] | None = None,
    before: str | Path | None = None,
    after: str | Path | None = None,
    config: str | Path | None = None,
    class_names: str | Path | None = None,
    split: str | None = None,
    val_split: str | None = None,
    picture: str | None = None,
    limit: int | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Count the anchors of a step that learns `new`, on data in which `old` is labelled too.

    `before` and `after` are the models on either side of the step, whose RPNs' recall is measured.
    They stand for `old` and `new` where those are not given. The anchors are those of the first of
    them, else of `config`, else of the paper's detector. `limit` takes that many pictures, evenly.
    """
    models = {}
    if before:
        models["before"] = Detector.open(before, config, class_names, settings, "analyze")
    if after:
        models["after"] = Detector.open(after, settings=settings, command="analyze")
    cfg = next(iter(models.values())).cfg if models else load_config(config or PAPER, settings)
    dataset = load_training_labels(data, split)
    old, new = _classes(dataset, models, old, new)
    classes = [*old, *new]
    records = [
        record
        for record in training_records(dataset, classes, classes)
        if any(is_ordinary(x) and x["category_id"] >= len(old) for x in record["annotations"])
    ]
    if not records:
        raise InputError(f"{data} has no picture with an object of {', '.join(new)}.")
    shown = _named(records, picture) if picture else None
    test = spread(_validation(data, val_split, classes), limit) if models else []

    labeller, records = AnchorLabeller(cfg, len(old)), spread(records, limit)
    counts = [labeller.count(record) for record in track(records, "Labelling anchors")]
    results: dict[str, Any] = {"old": old, "new": new, "split": dataset.split} | totals(counts)
    shown = shown or _typical(records, counts)
    if Path(shown["file_name"]).is_file():
        figure = Path(out, "anchors.png")
        with replacing(figure) as temporary:
            anchor_figure(shown, labeller(shown), classes, len(old)).save(temporary)
        results |= {"figure": str(figure), "picture": shown["file_name"]}
    if models:
        results["recall_images"] = len(test)
        results["recall"] = {x: _recall(model, test, len(old), x) for x, model in models.items()}
    write_json(Path(out, "analysis.json"), results)
    return results


def _classes(
    dataset: Dataset,
    models: dict[str, Detector],
    old: Sequence[str] | None,
    new: Sequence[str] | None,
) -> tuple[list[str], list[str]]:
    def without(names: Sequence[str], others: Sequence[str]) -> list[str]:
        return [name for name in names if class_key(name) not in map(class_key, others)]

    require_classes(old or (), dataset.class_names, "--old")
    old = old or (models["before"].class_names if "before" in models else None)
    new = new or (without(models["after"].class_names, old) if old and "after" in models else None)
    if not new:
        raise InputError("Name the step's classes with --new, or give --before and --after.")
    require_classes(new, dataset.class_names, "--new")
    return without(old or dataset.class_names, new), list(new)


def _validation(data: str | Path, split: str | None, classes: Sequence[str]) -> list[Record]:
    if not (split := split or find_splits(data).val):
        raise InputError(f"{data} has no validation split to measure recall on; give --val-split.")
    return relabel(load_dataset(data, split), classes)


def _named(records: Sequence[Record], picture: str) -> Record:
    for record in records:
        if Path(record["file_name"]).stem == Path(picture).stem:
            return record
    raise InputError(f"--picture: the step does not train on a picture named {picture}.")


def _typical(records: Sequence[Record], counts: Sequence[dict[str, float]]) -> Record:
    """Of the pictures with false negatives, that with the median number."""
    wrong = sorted((n, i) for i, own in enumerate(counts) if (n := own["false_negatives"]))
    return records[wrong[len(wrong) // 2][1] if wrong else 0]


def _recall(detector: Detector, records: list[Record], num_old: int, name: str) -> dict[str, Any]:
    numbered = [record | {"image_id": index} for index, record in enumerate(records)]
    proposals = {
        item["image_id"]: result["proposal_boxes"]
        for batch in track(DetectionLoader(detector.cfg, numbered), f"Proposals {name} the step")
        for item, result in zip(batch, detector.model(batch), strict=True)
    }
    boxes = [proposals[index] for index in range(len(records))]

    def only(record: Record, is_old: bool) -> Record:
        own = [x for x in record["annotations"] if (x["category_id"] < num_old) == is_old]
        return {"annotations": own}

    return {
        group: proposal_recall([only(record, group == "old") for record in records], boxes)
        for group in ("old", "new")
    }
