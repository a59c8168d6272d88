"""A confusion matrix in the forms that a page and a terminal can show."""

from itertools import compress
from typing import NamedTuple

from ..experiment.results import Confusion

__all__ = ["Matrix", "commonest", "shown"]


class Matrix(NamedTuple):
    """The names of the columns, and each row's name and counts."""

    columns: list[str]
    rows: list[tuple[str, list[int]]]


def shown(confusion: Confusion) -> Matrix:
    """Name the rows and columns, and leave out the classes that play no part in the dataset."""
    labelled = [any(row) for row in confusion.counts[:-1]]
    detected = [any(column) for column in zip(*confusion.counts, strict=True)]
    columns = [*(x or y for x, y in zip(labelled, detected, strict=False)), True]
    rows = zip([*confusion.classes, "background"], confusion.counts, strict=True)
    return Matrix(
        list(compress([*confusion.classes, "not detected"], columns)),
        [(name, list(compress(row, columns))) for name, row in compress(rows, [*labelled, True])],
    )


def commonest(confusion: Confusion) -> list[tuple[str, str, int]]:
    """List each true class, a wrong class that it was given and how often, the commonest first."""
    pairs = [
        (true, detected, count)
        for true, row in zip(confusion.classes, confusion.counts, strict=False)
        for detected, count in zip(confusion.classes, row, strict=False)
        if count and true != detected
    ]
    return sorted(pairs, key=lambda pair: -pair[2])
