"""Printing the entries of `ilod predict` as they come, so that none has to be kept."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..utils.files import listing
from .printing import print_table

__all__ = ["print_entries"]


def print_entries(
    entries: Iterable[dict[str, Any]], lowest: float, out: str | None, as_json: bool
) -> int:
    """Print the entries as JSON, or else a count of their detections.

    Args:
        entries: one for each image and video frame.
        lowest: the lowest score that is counted.
        out: the folder that the drawings went to.
        as_json: whether to print the entries themselves.

    Returns:
        The number of files that could not be read.
    """
    found: Counter[str] = Counter()
    images = failed = 0
    with listing(sys.stdout.write if as_json else len, ensure_ascii=True) as add:
        for entry in entries:
            if as_json:
                add(entry)
            images, failed = images + ("error" not in entry), failed + ("error" in entry)
            found.update(x["class"] for x in entry["detections"] if x["score"] >= lowest)
    if not as_json:
        title = f"Detections from score {lowest:g} in {images} images"
        print_table(title, ["class", "count"], found.most_common())
        print(f"\nThe drawn images and predictions.json are in {out}")
    return failed
