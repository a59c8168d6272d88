"""What `train` and `add` teach: the classes, the pictures to learn from, and those to judge by."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detectron2.utils import comm

from ..console import say
from ..data import Dataset, class_key, find_splits
from ..data.catalog import register
from ..data.holdout import hold_out, source_picture
from ..data.pictures import require_readable
from ..data.protocol import relabel
from ..data.readers.dataset import Record
from ..errors import InputError
from ..files import digest, write_json
from .labels import box_counts, load_for_testing, load_labels, renamed, require_classes

__all__ = ["Lesson", "prepare_lesson"]

HELD_OUT = 0.15


@dataclass
class Lesson:
    class_names: list[str]  # The model's, afterwards. The records' ids index these.
    new: list[str]
    known: list[str]  # Labelled here, and already the model's.
    ignored: list[str]  # In the data, but not chosen or without a box.
    train: list[Record]
    val: list[Record]  # With the labels of every class of the model, chosen or not.

    def register(self, out: Path) -> tuple[str, str]:
        """Put both sides in Detectron2's catalog, and return their names."""
        stem = "ilod_" + hashlib.sha256(bytes(out.absolute())).hexdigest()[:8]
        old = len(self.class_names) - len(self.new) or len(self.class_names)
        register(f"{stem}_train", lambda: self.train, self.class_names)
        register(f"{stem}_val", lambda: self.val, self.class_names, num_base_classes=old)
        return f"{stem}_train", f"{stem}_val"

    def save_split(self, path: Path) -> None:
        sides = {"train": self.train, "val": self.val}
        if comm.is_main_process():
            write_json(path, {k: [x["file_name"] for x in v] for k, v in sides.items()})

    def announce(self) -> None:
        for title, names in ("New", self.new), ("Known", self.known), ("Ignored", self.ignored):
            say(f"{title} classes: {', '.join(names) or 'none'}")
        say(f"{len(self.train)} pictures to train on, {len(self.val)} to validate on.")


def prepare_lesson(
    data: str | Path,
    *,
    old_classes: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    val: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    withheld: Sequence[Record] = (),
    seed: int = 0,
) -> Lesson:
    """`classes` are those whose labels to use, by default all. `withheld` is never trained on."""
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
        say(f"Holding out pictures for validation, as {splits.note}.")
    dataset = _without(dataset, [*withheld, *(validation.records if validation else ())], data)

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
        say(f"Leaving out {others} pictures that have labels of ignored classes only.")
    if validation is None:
        train, held = hold_out(train, HELD_OUT, seed)
        files = {record["file_name"] for record in held}
        validation = replace(
            dataset, records=[x for x in dataset.records if x["file_name"] in files]
        )
    require_readable([*train, *validation.records, *withheld])
    return Lesson(names, new, known, ignored, train, relabel(validation, names))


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


def _without(dataset: Dataset, withheld: Sequence[Record], data: str | Path) -> Dataset:
    """Leave out pictures that are withheld, as copies under other names too."""
    if not withheld:
        return dataset
    digests = {digest(record["file_name"]) for record in withheld}
    sizes = {Path(record["file_name"]).stat().st_size for record in withheld}
    sources = {source_picture(record["file_name"]) for record in withheld}
    kept = [
        record
        for record in dataset.records
        if source_picture(name := record["file_name"]) not in sources
        and not (Path(name).stat().st_size in sizes and digest(name) in digests)
    ]
    if not kept:
        raise InputError(
            f"{data}: every training picture is also among those to judge the model by."
        )
    if shared := len(dataset.records) - len(kept):
        say(f"Not training on {shared} pictures that are also among those to judge the model by.")
    return replace(dataset, records=kept)
