"""What `train` and `add` teach: the classes, the pictures to learn from, and those to judge by."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from detectron2.utils import comm

from ..data import Dataset, class_key, find_splits
from ..data.catalog import register
from ..data.holdout import hold_out
from ..data.identity import twins
from ..data.images import require_readable
from ..data.protocol import is_ordinary, relabel
from ..data.readers.dataset import Record
from ..data.seen import Seen
from ..errors import InputError
from ..evaluation.results import is_enough
from ..utils.console import say
from ..utils.files import write_json
from .datasets import (
    box_counts,
    labelled_classes,
    leave_out_seen,
    load_for_testing,
    load_labels,
    renamed,
    require_classes,
    with_groups,
)

__all__ = ["TrainingData", "prepare_training_data"]

HELD_OUT = 0.15, 0.3  # The second share is for when the first has too few objects to judge by.


@dataclass
class TrainingData:
    """The classes and the images of one `train` or `add`."""

    class_names: list[str]  # The model's, afterwards. The records' ids index these.
    new: list[str]
    known: list[str]  # Labelled here, and already the model's.
    ignored: list[str]  # In the data, but not chosen or without a box.
    train: list[Record]
    val: list[Record]  # With the labels of every class of the model, chosen or not.
    labelled: list[str]  # The classes that the validation data is annotated for.
    root: Path  # The training data's folder.
    trial: "TrainingData | None" = None  # With the images held out that were too few for an AP.

    def register(self, out: Path, ap_rule: str) -> tuple[str, str]:
        """Put both sides in Detectron2's catalog, and return their names."""
        stem = "ilod_" + hashlib.sha256(bytes(out.absolute())).hexdigest()[:8]
        old = len(self.class_names) - len(self.new) or len(self.class_names)
        register(f"{stem}_train", lambda: self.train, self.class_names)
        register(
            f"{stem}_val", lambda: self.val, self.class_names, num_base_classes=old, ap_rule=ap_rule
        )
        return f"{stem}_train", f"{stem}_val"

    def save_split(self, path: Path) -> None:
        """Write each side's file names, relative to the folder that its images have in common."""
        sides = {"train": self.train, "val": self.val}
        files = {side: [x["file_name"] for x in records] for side, records in sides.items()}
        roots = {side: _common_folder(own) for side, own in files.items() if own}
        common = _common_folder([*files["train"], *files["val"]])
        if Path(common).is_relative_to(self.root):  # Or --val would add the path between the two.
            roots = dict.fromkeys(roots, common)
        names = {
            side: [Path(os.path.relpath(file, roots[side])).as_posix() for file in own]
            for side, own in files.items()
        }
        if comm.is_main_process():
            write_json(path, names)

    def announce(self) -> None:
        for title, names in ("New", self.new), ("Known", self.known), ("Ignored", self.ignored):
            say(f"{title} classes: {', '.join(names) or 'none'}")
        say(f"{len(self.train)} images to train on, {len(self.val)} to validate on.")


def prepare_training_data(
    data: str | Path,
    *,
    old_classes: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    val: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    withheld: Sequence[Dataset] = (),
    seen: Seen | None = None,
    seed: int = 0,
) -> TrainingData:
    """Read a dataset, and decide what to train on and what to validate on.

    Args:
        data: the dataset's path.
        old_classes: the model's so far.
        classes: those whose labels to use; by default all.
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        rename: new class names by old.
        withheld: datasets that are never trained on, and nor are their near-duplicates.
        seen: the images that the model has been trained on, which are never validated on.
        seed: for the held-out share.
    """
    seen = seen or Seen()
    rename, splits = rename or {}, find_splits(data)
    dataset = load_labels(data, splits.train)
    require_classes(rename, dataset.class_names, "--rename")
    dataset = renamed(dataset, rename)
    validation = None
    if val is not None:
        validation = load_for_testing(val, None, rename)
    elif splits.val:
        validation = load_for_testing(data, splits.val, rename)
    if splits.note and val is None:
        say(f"Holding out images for validation, as {splits.note}.")
    if validation is not None:
        validation = leave_out_seen(validation, seen)
        if not validation.records:
            say("The model was trained on every validation image, so others are held out.")
            validation = None
    dataset = _without(dataset, [*withheld, *filter(None, [validation])], data)

    chosen = _choose(dataset, classes, data)
    keys, old = set(map(class_key, chosen)), set(map(class_key, old_classes))
    new = [name for name in chosen if class_key(name) not in old]
    known = [name for name in old_classes if class_key(name) in keys]
    ignored = [name for name in dataset.class_names if class_key(name) not in keys]
    names = [*old_classes, *new]

    # A picture whose labels are all of other classes belongs to another lesson.
    pairs = zip(relabel(dataset, names, chosen), dataset.records, strict=True)
    train = [own for own, full in pairs if own["annotations"] or not full["annotations"]]
    if others := len(dataset.records) - len(train):
        say(f"Leaving out {others} images that have labels of ignored classes only.")
    rest, enough = train, True
    if validation is None:
        rest, held, enough = _split(train, seen, seed, len(old_classes) if new else 0)
        files = {record["file_name"] for record in held}
        records = [record for record in dataset.records if record["file_name"] in files]
        labelled, validation = labelled_classes(dataset), replace(dataset, records=records)
    else:
        labelled = [*chosen, *labelled_classes(validation)]
    require_readable([*train, *validation.records, *(x for one in withheld for x in one.records)])
    records, root = with_groups(relabel(validation, names)), dataset.root.absolute()
    lesson = TrainingData(names, new, known, ignored, rest, records, labelled, root)
    if enough:
        return lesson
    say("Too few objects could be held out to measure AP, so every image is trained on.")
    return replace(lesson, train=train, val=[], trial=lesson if records else None)


def _split(
    records: list[Record], seen: Seen, seed: int, first_taught: int
) -> tuple[list[Record], list[Record], bool]:
    """Hold out images that no step has seen, and say whether they are enough to judge by."""
    keep = list(compress(records, seen.among(records)))
    if keep:
        say(f"Not validating on {len(keep)} images that an earlier step was trained on.")
    for share in HELD_OUT:
        train, held = hold_out(records, share, seed, keep)
        counts = [
            sum(is_ordinary(box) and box["category_id"] >= first_taught for box in x["annotations"])
            for x in held
        ]
        if is_enough(sum(counts), sum(map(bool, counts))):
            return train, held, True
    return *hold_out(records, HELD_OUT[0], seed, keep), False


def _common_folder(files: Sequence[str]) -> str:
    return os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])


def _choose(dataset: Dataset, classes: Sequence[str] | None, data: str | Path) -> list[str]:
    """In the order asked for, and spelt as the data has them."""
    counts = box_counts(dataset)
    spelling = {class_key(name): name for name in reversed(dataset.class_names)}
    require_classes(classes or (), dataset.class_names, "--classes")
    keys = dict.fromkeys(map(class_key, classes or dataset.class_names))
    empty = [spelling[key] for key in keys if not counts[key]]
    if (classes and empty) or len(empty) == len(keys):
        raise InputError(
            f"{data} has no box to learn {', '.join(map(repr, empty)) or 'a class'} from."
        )
    return [spelling[key] for key in keys if counts[key]]


def _without(dataset: Dataset, withheld: Sequence[Dataset], data: str | Path) -> Dataset:
    """Leave out the images that are withheld, and their copies and near-duplicates."""
    kept = dataset
    for other in withheld:
        own = set(map(class_key, labelled_classes(dataset)))
        shared = [name for name in labelled_classes(other) if class_key(name) in own]
        is_twin = twins(relabel(kept, shared), relabel(other, shared))
        kept = replace(kept, records=list(compress(kept.records, ~is_twin)))
    if withheld and not kept.records:
        raise InputError(f"{data}: every training image is also among those to judge the model by.")
    if count := len(dataset.records) - len(kept.records):
        say(f"Not training on {count} images, or near-duplicates of images, that judge the model.")
    return kept
