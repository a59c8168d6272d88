"""How often each image is drawn for training, so that rare classes and few images count."""

import math
from collections import Counter
from collections.abc import Sequence

from .protocol import is_ordinary
from .readers.dataset import Record

__all__ = ["at_share", "by_class", "repeats"]

_EMPTY_SHARE = 0.1  # Of the draws, the most that go to images with no object.


def repeats(records: Sequence[Record]) -> list[float]:
    """Return how often each record is drawn in an epoch: its "repeat", which is 1 by default."""
    return [record.get("repeat", 1) for record in records]


def by_class(records: Sequence[Record]) -> list[Record]:
    """Give each record a "repeat" that follows the rarest class in it.

    As in LVIS's repeat factor sampling, a class in a hundredth as many images as another is drawn
    ten times as often. The images with objects are drawn once on average. Those without are drawn
    once at most, and less often if they would crowd out the others.
    """
    classes = [
        {box["category_id"] for box in filter(is_ordinary, x["annotations"])} for x in records
    ]
    counts = Counter(index for own in classes for index in own)
    factors = [max((1 / math.sqrt(counts[index]) for index in own), default=0) for own in classes]
    labelled = sum(map(bool, classes))
    if not labelled:
        return list(records)
    scale, room = labelled / sum(factors), labelled * _EMPTY_SHARE / (1 - _EMPTY_SHARE)
    empty = min(room / max(len(records) - labelled, 1), 1)
    return [
        record | {"repeat": round(scale * factor or empty, 6)}
        for record, factor in zip(records, factors, strict=True)
    ]


def at_share(records: Sequence[Record], others: Sequence[Record], share: float) -> list[Record]:
    """Return `records`, repeated so that they are a `share` of the draws beside `others`."""
    scale = share / (1 - share) * sum(repeats(others)) / (sum(repeats(records)) or 1)
    return [x | {"repeat": round(scale * x.get("repeat", 1), 6)} for x in records]
