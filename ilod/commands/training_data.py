"""The classes that `train` and `add` teach, and the images that they train and validate on."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.keys import changed
from ..data import Dataset, class_key, find_splits
from ..data.catalog import register
from ..data.holdout import hold_out
from ..data.identity import twins
from ..data.images import require_readable
from ..data.protocol import is_ordinary, relabel
from ..data.readers.dataset import Record
from ..data.readers.splits import Splits
from ..data.repeats import at_share, by_class
from ..data.seen import Seen
from ..data.settings import caps_for, size_for
from ..errors import InputError, NoDataset
from ..experiment.plan import with_proposals
from ..experiment.results import is_enough
from ..experiment.training import Training
from ..methods import get_method
from ..utils.console import say
from ..utils.files import write_json
from .class_choice import choose_classes
from .datasets import (
    labelled_classes,
    leave_out_seen,
    list_images,
    load_for_testing,
    load_labels,
    renamed,
    require_classes,
    with_groups,
)

__all__ = ["TrainingData", "prepare_training_data"]

HELD_OUT = 0.15, 0.3  # The second share is for when the first has too few objects for an AP.


@dataclass
class TrainingData:
    """The classes and the images of one `train` or `add`."""

    class_names: list[str]  # The model's classes after training, which the records' ids index.
    new: list[str]  # The classes that the model does not have yet.
    known: list[str]  # Labelled here, and already the model's.
    ignored: list[str]  # In the data, but not chosen or without a box.
    partial: list[str]  # New or known, and labelled for only some of their objects.
    train: list[Record]
    val: list[Record]  # With the labels of every class of the model, chosen or not.
    labelled: list[str]  # The classes that the validation data is annotated for.
    root: Path  # The training data's folder.
    trial: "TrainingData | None" = None  # If `val` is empty, a split to measure retention with.
    replayed: Sequence[Record] = ()  # Old images, which are trained on too.

    def needed_settings(
        self, cfg: CfgNode, name: str | Path, settings: Sequence[Any], may_grow: bool
    ) -> dict[str, Any]:
        """Return the input size and the caps on detections that this data needs, by config key.

        Args:
            cfg: the config so far.
            name: the dataset's path, for messages.
            settings: the user's config keys and values in turn. These keys are left alone.
            may_grow: whether the input may be enlarged for small objects.
        """
        size = size_for(cfg, self.train, self.class_names, str(name), settings[::2], may_grow)
        return size | caps_for(cfg, [*self.train, *self.val], settings[::2])

    def training(self, title: str, cfg: CfgNode, out: Path, **options: Any) -> Training:
        """Register both splits with Detectron2, and return a `Training` on them into `out`."""
        stem = "ilod_" + hashlib.sha256(bytes(out.absolute())).hexdigest()[:8]
        num_old = len(self.class_names) - len(self.new) or len(self.class_names)
        metadata = {"num_base_classes": num_old, "ap_rule": cfg.ILOD.PROTOCOL.AP_RULE}
        register(f"{stem}_train", self._drawn(cfg).copy, self.class_names)
        register(f"{stem}_val", lambda: self.val, self.class_names, **metadata)
        values = {
            "DATASETS.TRAIN": (f"{stem}_train",),
            "DATASETS.TEST": (f"{stem}_val",),
            "MODEL.ROI_HEADS.NUM_CLASSES": len(self.class_names),
            "OUTPUT_DIR": str(out),
        }
        training = Training(title, changed(cfg, values), self.class_names, **options)
        return with_proposals([training])[0]

    def _drawn(self, cfg: CfgNode) -> list[Record]:
        """Return the records to train on, each with how often it is to be drawn."""
        is_first = self.new == self.class_names
        # The published methods draw every image alike, as their papers do.
        balances = is_first or get_method(cfg.ILOD.METHOD).partial_labels
        records = by_class(self.train) if balances else self.train
        return [*records, *at_share(self.replayed, records, cfg.ILOD.REPLAY_SHARE)]

    def save_split(self, path: Path) -> None:
        """Write split.json: each split's file names, relative to its images' folder."""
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
        """Tell the user which classes and how many images will be used."""
        for title, names in ("New", self.new), ("Known", self.known), ("Ignored", self.ignored):
            say(f"{title} classes: {', '.join(names) or 'none'}")
        if self.partial:
            say(f"Only partly labelled: {', '.join(self.partial)}")
        split = self.trial or self
        say(f"{len(split.train)} images to train on, {len(split.val)} to validate on.")
        if not self.val:
            say(f"That is too few for an AP, so the final model trains on all {len(self.train)}.")


def prepare_training_data(
    data: str | Path,
    *,
    old_classes: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    complete: Sequence[str] = (),
    partial: Sequence[str] = (),
    val: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    withheld: Sequence[Dataset] = (),
    seen: Seen | None = None,
    seed: int = 0,
) -> TrainingData:
    """Read a dataset, and decide what to train on and what to validate on.

    Args:
        data: the dataset's path.
        old_classes: the classes that the model already has.
        classes, complete, partial: as `choose_classes` takes them. With `complete`, the data may
            be a plain folder of images.
        val: a dataset to validate on, in place of the data's own split or a held-out share.
        rename: new class names by old.
        withheld: datasets that are never trained on, and nor are their near-duplicates.
        seen: the images that the model has been trained on, which are never validated on.
        seed: for the held-out share.
    """
    seen = seen or Seen()
    rename, (dataset, splits) = rename or {}, _read(data, may_be_plain=bool(complete))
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

    choice = choose_classes(dataset, data, old_classes, classes, complete, partial)
    names, chosen = [*old_classes, *choice.new], [*choice.known, *choice.new]

    # An image with no labels is background, but one with only ignored labels is left out.
    pairs = zip(relabel(dataset, names, chosen), dataset.records, strict=True)
    whole = {"complete_classes": [names.index(x) for x in chosen if x not in choice.partial]}
    train = [x | whole for x, full in pairs if x["annotations"] or not full["annotations"]]
    if others := len(dataset.records) - len(train):
        say(f"Leaving out {others} images that have labels of ignored classes only.")
    rest, enough = train, True
    if validation is None:
        rest, held, enough = _split(train, seen, seed, len(old_classes) if choice.new else 0)
        files = {record["file_name"] for record in held}
        records = [record for record in dataset.records if record["file_name"] in files]
        labelled, validation = labelled_classes(dataset), replace(dataset, records=records)
    else:
        labelled = labelled_classes(validation)
    # Another dataset need not be free of a class that this one is free of.
    labelled += chosen if val is None else set(chosen) & set(labelled_classes(dataset))
    unsure = set(map(class_key, choice.partial if val is None else ()))
    labelled = [name for name in labelled if class_key(name) not in unsure]
    require_readable([*train, *validation.records, *(x for one in withheld for x in one.records)])
    records, root = with_groups(relabel(validation, names)), dataset.root.absolute()
    prepared = TrainingData(names, *choice, rest, records, labelled, root)
    if enough:
        return prepared
    return replace(prepared, train=train, val=[], trial=prepared if records else None)


def _read(data: str | Path, may_be_plain: bool) -> tuple[Dataset, Splits]:
    try:
        splits = find_splits(data)
    except NoDataset:
        if not may_be_plain:
            raise
        return list_images(data), Splits([], None, None)
    return load_labels(data, splits.train), splits


def _split(
    records: list[Record], seen: Seen, seed: int, first_new: int
) -> tuple[list[Record], list[Record], bool]:
    """Hold out images that no step has seen, and say whether they are enough for an AP."""
    keep = list(compress(records, seen.among(records)))
    if keep:
        say(f"Not validating on {len(keep)} images that an earlier step was trained on.")
    for share in HELD_OUT:
        train, held = hold_out(records, share, seed, keep)
        counts = [
            sum(is_ordinary(box) and box["category_id"] >= first_new for box in x["annotations"])
            for x in held
        ]
        if is_enough(sum(counts), sum(map(bool, counts))):
            return train, held, True
    return *hold_out(records, HELD_OUT[0], seed, keep), False


def _common_folder(files: Sequence[str]) -> str:
    return os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])


def _without(dataset: Dataset, withheld: Sequence[Dataset], data: str | Path) -> Dataset:
    """Leave out the images that are withheld, and their copies and near-duplicates."""
    kept = dataset
    for other in withheld:
        own = set(map(class_key, labelled_classes(dataset)))
        shared = [name for name in labelled_classes(other) if class_key(name) in own]
        is_duplicate = twins(relabel(kept, shared), relabel(other, shared))
        kept = replace(kept, records=list(compress(kept.records, ~is_duplicate)))
    if withheld and not kept.records:
        raise InputError(f"{data}: every training image is also a validation or --check image.")
    if count := len(dataset.records) - len(kept.records):
        say(f"Not training on {count} images, as they or their near-duplicates are evaluated on.")
    return kept
