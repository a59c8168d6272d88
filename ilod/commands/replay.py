"""The old images of `ilod add --replay`, which are trained on beside the new data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ..data import Dataset, class_key
from ..data.identity import twins
from ..data.images import require_readable
from ..data.protocol import relabel, spread
from ..data.readers.dataset import Record
from ..errors import InputError
from ..utils.console import say
from .datasets import labelled_classes, load_or_list, renamed
from .training_data import TrainingData

__all__ = ["with_replay"]

_PER_IMAGE, _AT_LEAST = 2, 2000  # How many are used, for each image of the new data and in all.


def with_replay(
    prepared: TrainingData,
    paths: Sequence[str | Path],
    checks: Sequence[Dataset],
    rename: Mapping[str, str],
    partial: Sequence[str],
) -> TrainingData:
    """Add some old images to the data of a training, and of its trial if it has one.

    An image is left out if it or a near-duplicate is measured on, or is in the new data, whose
    labels may be its corrections.

    Args:
        prepared: the new data.
        paths: datasets, of which the training split is used, or plain folders of images.
        checks: the datasets of --check.
        rename: new class names by old.
        partial: the classes that are not completely labelled, even where they have boxes.
    """
    taken = [*prepared.train, *prepared.val, *(x for one in checks for x in one.records)]
    taken, replayed = _unlabelled(taken), []
    for path in paths:
        dataset = renamed(load_or_list(path), rename)
        most = max(_PER_IMAGE * len(prepared.train), _AT_LEAST)
        records = spread(relabel(dataset, prepared.class_names), most)
        kept = list(compress(records, ~twins(_unlabelled(records), taken)))
        if not kept:
            raise InputError(
                f"--replay {path}: every image is also in the data or in --check. What is replayed "
                "is trained on, so it cannot be measured on."
            )
        keys = set(map(class_key, labelled_classes(dataset))) - set(map(class_key, partial))
        complete = [i for i, name in enumerate(prepared.class_names) if class_key(name) in keys]
        replayed += [x | {"complete_classes": complete, "replayed": True} for x in kept]
        labels = ", ".join(prepared.class_names[index] for index in complete) or "no class"
        say(f"Replaying {len(kept)} images of {path}, which are completely labelled for {labels}.")
        if count := len(records) - len(kept):
            say(f"Not replaying {count} that are in the data or in --check, or nearly so.")
    require_readable(replayed)
    trial = prepared.trial and replace(prepared.trial, replayed=replayed)
    return replace(prepared, replayed=replayed, trial=trial)


def _unlabelled(records: Sequence[Record]) -> list[Record]:
    return [record | {"annotations": []} for record in records]
