"""Protocols, and the records that each of their steps sees."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..errors import InputError
from ..utils.class_names import class_key
from .readers.dataset import Dataset, Record

__all__ = ["Protocol", "ProtocolStep", "is_ordinary", "relabel", "spread", "training_records"]


@dataclass(frozen=True)
class ProtocolStep:
    """One phase of a protocol.

    Attributes:
        index: 0 for the base step.
        old_classes: those of all earlier steps.
        new_classes: those that this step adds.
    """

    index: int
    old_classes: tuple[str, ...]
    new_classes: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of the step's model: the old ones, and then the new."""
        return self.old_classes + self.new_classes


class Protocol:
    """A class order and the number of classes that each step adds. Indexing it gives a step.

    Args:
        classes: distinct names, in the order in which they are learnt.
        increments: the number of classes in each step, such as [15, 5].
    """

    def __init__(self, classes: Sequence[str], increments: Sequence[int]) -> None:
        self.classes, self.increments = tuple(map(str, classes)), tuple(increments)
        if not increments or not all(type(count) is int and count > 0 for count in increments):
            raise InputError(f"Increments are counts of classes, like [15, 5], not {increments}.")
        if sum(increments) != len(classes):
            raise InputError(
                f"The increments {list(increments)} add up to {sum(increments)}, but there are "
                f"{len(classes)} classes. ILOD.PROTOCOL.CLASSES chooses and orders them."
            )
        [(name, count)] = Counter(map(class_key, self.classes)).most_common(1)
        if count > 1:
            raise InputError(f"The class order has {name!r} {count} times.")

    @property
    def name(self) -> str:
        """The name as papers write it: 15+5, or 15+1x5 for five steps of one class."""
        runs = [(count, len(list(run))) for count, run in groupby(self.increments[1:])]
        later = [f"{count}x{times}" if times > 1 else str(count) for count, times in runs]
        return "+".join([str(self.increments[0]), *later])

    def __len__(self) -> int:
        return len(self.increments)

    def __getitem__(self, index: int) -> ProtocolStep:
        index = range(len(self))[index]
        start, end = sum(self.increments[:index]), sum(self.increments[: index + 1])
        return ProtocolStep(index, self.classes[:start], self.classes[start:end])

    def __iter__(self) -> Iterator[ProtocolStep]:
        return map(self.__getitem__, range(len(self)))


def is_ordinary(annotation: dict) -> bool:
    """Return whether an annotation is an object to learn and find: not difficult, not a crowd."""
    return not (annotation.get("difficult") or annotation.get("iscrowd"))


def relabel(
    dataset: Dataset, classes: Sequence[str], keep: Sequence[str] | None = None
) -> list[Record]:
    """Copy every record of a dataset, with its annotations numbered by another list of classes.

    Args:
        dataset: its classes are matched to the others by name.
        classes: what the new "category_id" values index.
        keep: the classes whose annotations are kept; by default all of `classes`.
    """
    kept = set(map(class_key, classes if keep is None else keep))
    index = {class_key(name): i for i, name in enumerate(classes) if class_key(name) in kept}
    ids = [index.get(class_key(name)) for name in dataset.class_names]

    def relabelled(record: Record) -> Record:
        boxes = (box for box in record["annotations"] if ids[box["category_id"]] is not None)
        return record | {"annotations": [x | {"category_id": ids[x["category_id"]]} for x in boxes]}

    return list(map(relabelled, dataset.records))


def spread(records: Sequence[Record], limit: int | None) -> list[Record]:
    """Return at most `limit` of the records, taken at even intervals. None or 0 takes all."""
    count = min(limit or len(records), len(records))
    return [records[index * len(records) // count] for index in range(count)]


def training_records(dataset: Dataset, classes: Sequence[str], keep: Sequence[str]) -> list[Record]:
    """Return the records that a step trains on.

    These are the result of `relabel` for the same arguments, without difficult objects, and without
    the images that then have nothing but crowds.
    """
    records = relabel(dataset, classes, keep)
    for record in records:
        record["annotations"] = [box for box in record["annotations"] if not box["difficult"]]
    return [record for record in records if any(map(is_ordinary, record["annotations"]))]
