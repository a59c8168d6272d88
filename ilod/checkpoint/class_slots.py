"""Giving each of a checkpoint's class slots a name of its own."""

import logging
from collections import defaultdict

from ..errors import InputError
from ..utils.class_names import class_key
from .weights import State, count_classes

__all__ = ["name_slots"]

logger = logging.getLogger(__name__)

_BACKGROUND = "background", "bg"


def name_slots(names: list[str], state: State, origin: str, weights: str) -> list[str]:
    """Fit a user's class names to a detector, which may have spare or repeated slots.

    Args:
        names: in the order of the slots.
        state: the detector's weights.
        origin: where the names are from, for messages.
        weights: where the weights are from, likewise.

    Returns:
        A distinct name for each slot. No slot changes its index.
    """
    count = count_classes(state) or 0
    untrained = _never_trained(state, count)
    if len(names) == count + 1:  # Detectron2 has no slot for the background among the classes.
        names = [name for name in names if class_key(name).strip("_") not in _BACKGROUND]
    spare = count - len(names)
    # One spare slot may as well be the first, which Roboflow's parent category takes.
    is_first = spare == 1 and 0 in untrained and count - 1 not in untrained
    if spare < 0 or not names or (spare == 1 and not untrained & {0, count - 1}):
        hint = " If a slot is unused, give it any name in its place." if spare > 0 else ""
        raise InputError(
            f"{origin} has {len(names)} class names, but {weights} has {count} classes.{hint}"
        )
    if spare:
        where = "first" if is_first else f"last {spare}"
        message = "%s names %d of the %d class slots of %s. Taking the %s to be unused."
        logger.warning(message, origin, len(names), count, weights, where)
        unused = [f"unused {index}" for index in range(len(names), count)]
        names = ["unused 0", *names] if is_first else [*names, *unused]
    return _distinct(names, untrained, origin)


def _never_trained(state: State, count: int) -> set[int]:
    """Return the slots whose box regression bias is still 0, since they never had an object."""
    bias = state.get("roi_heads.box_predictor.bbox_pred.bias")
    if bias is None or len(bias) != 4 * count:
        return set()
    return {index for index, row in enumerate(bias.reshape(count, 4)) if not row.any()}


def _distinct(names: list[str], untrained: set[int], origin: str) -> list[str]:
    """Add the slot's index to each repeated name, except in the name's last trained slot."""
    slots, names = defaultdict(list), list(names)
    for index, name in enumerate(names):
        slots[class_key(name)].append(index)
    for key, group in slots.items():
        trained = [index for index in group if index not in untrained]
        if len({names[index] for index in trained}) > 1:
            raise InputError(f"{origin} names the class {key!r} more than once, spelt differently.")
        for index in sorted(set(group) - {(trained or group)[-1]}):
            names[index] += f" ({index})"
            logger.warning("%s repeats a name, so slot %d is %r.", origin, index, names[index])
    return names
