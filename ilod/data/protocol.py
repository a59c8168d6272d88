"""A protocol is a class order and the number of classes that each step adds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from ..errors import InputError
from ..utils.class_names import class_key
from .readers.dataset import Dataset, Record

__all__ = ["Protocol", "ProtocolStep", "is_ordinary", "relabel", "spread", "training_records"]


@dataclass(frozen=True)
class ProtocolStep:
    index: int  # 0 is the base.
    old_classes: tuple[str, ...]
    new_classes: tuple[str, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.old_classes + self.new_classes


class Protocol:
    def __init__(self, classes: Sequence[str], increments: Sequence[int]) -> None:
        self.classes, self.increments = tuple(map(str, classes)), tuple(increments)
        if not increments or not all(type(count) is int and count > 0 for count in increments):
            raise InputError(
                f"Increments are counts of classes, such as [15, 5], not {increments}."
            )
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
        """As papers write it: 15+5, or 15+1x5 for five steps of one class."""
        runs = [(count, len(list(run))) for count, run in groupby(self.increments[1:])]
        later = [f"{count}x{times}" if times > 1 else str(count) for count, times in runs]
        return "+".join([str(self.increments[0]), *later])

    def __len__(self) -> int:
        return len(self.increments)

    def __getitem__(self, index: int) -> ProtocolStep:
        index = range(len(self))[index]
        start, end = list(accumulate(self.increments, initial=0))[index : index + 2]
        return ProtocolStep(index, self.classes[:start], self.classes[start:end])

    def __iter__(self) -> Iterator[ProtocolStep]:
        return map(self.__getitem__, range(len(self)))


def is_ordinary(annotation: dict) -> bool:
    """Whether a box counts as an object to learn and to find."""
    return not (annotation.get("difficult") or annotation.get("iscrowd"))


def relabel(
    dataset: Dataset, classes: Sequence[str], keep: Sequence[str] | None = None
) -> list[Record]:
    """Every picture, with only the boxes of `keep` (default: `classes`), indexed by `classes`."""
    kept = set(map(class_key, classes if keep is None else keep))
    index = {class_key(name): i for i, name in enumerate(classes) if class_key(name) in kept}
    ids = [index.get(class_key(name)) for name in dataset.class_names]
    return [
        record
        | {
            "annotations": [
                box | {"category_id": ids[box["category_id"]]}
                for box in record["annotations"]
                if ids[box["category_id"]] is not None
            ]
        }
        for record in dataset.records
    ]


def spread(records: Sequence[Record], limit: int | None) -> list[Record]:
    """At most `limit` of the records, taken at even intervals."""
    count = min(limit or len(records), len(records))
    return [records[index * len(records) // count] for index in range(count)]


def training_records(dataset: Dataset, classes: Sequence[str], keep: Sequence[str]) -> list[Record]:
    """The pictures with an ordinary object of `keep`, less difficult objects and other classes."""
    return [
        record | {"annotations": [box for box in record["annotations"] if not box["difficult"]]}
        for record in relabel(dataset, classes, keep)
        if any(map(is_ordinary, record["annotations"]))
    ]
