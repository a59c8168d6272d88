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
from ...report.images import save_image
from ...utils.console import track
from ...utils.files import write_json
from ...utils.ownership import OwnFiles
from ..datasets import require_classes
from .anchors import AnchorLabeller, anchor_figure, totals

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
    image: str | None = None,
    limit: int | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Count the anchors that a step mislabels, and measure its RPN's recall.

    Args:
        data: a dataset that is annotated for the old classes as well as the new.
        out: the folder for analysis.json and anchors.png, numbered if their name is taken.
        new: the classes that the step adds; by default those that `after` has and `before` lacks.
        old: the earlier classes; by default those of `before`, or else all the others.
        before: the model before the step. Its anchors are used, and its recall is measured.
        after: the model folder after the step, whose recall is measured.
        config: the config of `before` or, with no model, of the detector whose anchors to use.
            By default it is the paper's.
        class_names: a file with the class names of `before`, if that is a checkpoint.
        split: the split to count anchors in; by default the training split.
        val_split: the split to measure recall on; by default the validation split.
        image: the name of the image to draw; by default a typical one.
        limit: use this many images of each split, taken at even intervals.
        settings: config keys and values in turn.

    Returns:
        The contents of analysis.json: the counts of `totals` and, given models, their "recall".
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
        raise InputError(f"{data} has no image with an object of {', '.join(new)}.")
    shown = _named(records, image) if image else None
    test = spread(_validation(data, val_split, classes), limit) if models else []

    labeller, records = AnchorLabeller(cfg, len(old)), spread(records, limit)
    counts = [labeller.count(record) for record in track(records, "Labelling anchors")]
    results: dict[str, Any] = {"old": old, "new": new, "split": dataset.split} | totals(counts)
    shown = shown or _typical(records, counts)
    if Path(shown["file_name"]).is_file():
        drawing = anchor_figure(shown, labeller(shown), classes, len(old))
        figure = save_image(drawing, Path(out, "anchors.png"))
        results |= {"figure": str(figure), "picture": shown["file_name"]}
    if models:
        results["recall_images"] = len(test)
        results["recall"] = {x: _recall(model, test, len(old), x) for x, model in models.items()}
    outputs = OwnFiles()
    with outputs.writing(outputs.free_name(Path(out, "analysis.json"))) as file:
        write_json(file, results)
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


def _named(records: Sequence[Record], image: str) -> Record:
    for record in records:
        if Path(record["file_name"]).stem == Path(image).stem:
            return record
    raise InputError(f"--image: the step does not train on an image named {image}.")


def _typical(records: Sequence[Record], counts: Sequence[dict[str, float]]) -> Record:
    """Return, of the images with false negatives, the one with the median number."""
    wrong = sorted((n, i) for i, own in enumerate(counts) if (n := own["false_negatives"]))
    return records[wrong[len(wrong) // 2][1] if wrong else 0]


def _recall(detector: Detector, records: list[Record], num_old: int, name: str) -> dict[str, Any]:
    numbered = [record | {"image_id": index} for index, record in enumerate(records)]
    proposals = {  # The loader batches the images by size, so it changes their order.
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
