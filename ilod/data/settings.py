"""Settings that follow the data: caps on detections and proposals, and the input size."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import median
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.keys import lookup
from ..errors import InputError
from ..utils.console import say
from .images import resized_shape
from .protocol import is_ordinary
from .readers.dataset import Record

__all__ = ["caps_for", "size_for"]

logger = logging.getLogger(__name__)

# How many detections or proposals each cap must allow per object of the most crowded image.
_PER_OBJECT = {
    "TEST.DETECTIONS_PER_IMAGE": 1.5,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 2.5,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 2.5,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 5,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 5,
}
_SIZES = "MIN_SIZE_TRAIN", "MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST"
# An object's side in pixels at the network's input. The finest stride is 4 to 16.
_INVISIBLE_SIDE, _USABLE_SIDE, _GOOD_SIDE = 4, 8, 16
_LONGEST_SIDE = 1333  # Detectron2's own default.
_SIZE_STEP = 64  # Then the shorter side of a 4:3 image needs no padding at stride 16.
_FEWEST_BOXES = 5  # A class with fewer does not decide the size alone.


def caps_for(
    cfg: CfgNode, records: Sequence[Record], fixed: Collection[str] = (), training: bool = True
) -> dict[str, int]:
    """Raise the caps that the fullest image would run into, and say so.

    Args:
        cfg: the config to check.
        records: dataset dicts.
        fixed: the keys that the user has set, which stay as they are.
        training: whether the caps that only training uses matter.

    Returns:
        The new values by key.
    """
    most = max((sum(map(is_ordinary, x["annotations"])) for x in records), default=0)
    values = {
        key: 50 * math.ceil(factor * most / 50)
        for key, factor in _PER_OBJECT.items()
        if 0 <= lookup(cfg, key) < factor * most
        and key not in fixed
        and (training or not key.endswith("_TRAIN"))
    }
    if values:
        listed = ", ".join(f"{key} from {lookup(cfg, key)} to {x}" for key, x in values.items())
        say(f"An image has {most} objects. Raising {listed}.")
    return values


def size_for(
    cfg: CfgNode,
    records: Sequence[Record],
    class_names: Sequence[str],
    source: str,
    fixed: Collection[str] = (),
    may_grow: bool = True,
) -> dict[str, Any]:
    """Choose an input size at which every class's objects can be seen, and say so.

    Args:
        cfg: the config to check.
        records: the training dataset's dicts, with XYXY boxes.
        class_names: what their category ids index.
        source: the dataset's path, for messages.
        fixed: the keys that the user has set. If a size is among them, every size stays.
        may_grow: False for a trained model, whose old classes were learnt at its own size.

    Returns:
        The new values by key.

    Raises:
        InputError: if the objects all but vanish, and no size that may be chosen serves them.
    """
    side, index = _smallest_class(cfg, records)
    chosen = any(f"INPUT.{key}" in fixed for key in _SIZES)
    longest, wanted = cfg.INPUT.MAX_SIZE_TEST, cfg.ILOD.INPUT_FROM_DATA
    ideal = min(
        _SIZE_STEP * round(longest * wanted.OBJECT_SIDE / side / _SIZE_STEP), wanted.MAX_SIZE
    )
    if may_grow and not chosen and ideal > longest and side * ideal / longest >= _USABLE_SIDE:
        say(
            f"Enlarging the input's longer side from {longest} to {ideal} pixels, as the objects "
            f"of {class_names[index]!r} would be only {side:.0f} across."
        )
        return {key: x for key, x in _scaled(cfg, ideal / longest).items() if "_SIZE_" in key}
    if side >= _USABLE_SIDE:
        return {}
    finding = (
        f"the objects of {class_names[index]!r} are {side:.1f} pixels across at an input size of "
        f"{cfg.INPUT.MIN_SIZE_TEST}, and a detector needs about {_USABLE_SIDE}"
    )
    scale = min(_GOOD_SIDE / side, _LONGEST_SIDE / cfg.INPUT.MAX_SIZE_TEST)
    if may_grow and not chosen and side * scale >= _USABLE_SIDE:
        values = {key: x for key, x in _scaled(cfg, scale).items() if key not in fixed}
        say(f"Enlarging the input to {values['INPUT.MIN_SIZE_TEST']} pixels, as {finding}.")
        return values
    needed = _scaled(cfg, _GOOD_SIDE / side)
    pairs = " ".join(f"INPUT.{key} {needed[f'INPUT.{key}']}".replace(", ", ",") for key in _SIZES)
    advice = f"Cut the images into tiles or, if memory allows, pass {re.sub('[()]', '', pairs)}"
    if side < _INVISIBLE_SIDE and not chosen:
        raise InputError(f"{source}: {finding}. {advice}.")
    logger.warning("%s: %s. %s.", source, finding, advice)
    return {}


def _smallest_class(cfg: CfgNode, records: Sequence[Record]) -> tuple[float, int]:
    """Return the smallest of the classes' median object sides after resizing, and that class."""
    sizes, sides = (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST), defaultdict(list)
    for record in records:
        scale = resized_shape(record["height"], record["width"], *sizes)[0] / record["height"]
        for box in filter(is_ordinary, record["annotations"]):
            x0, y0, x1, y1 = box["bbox"]
            sides[box["category_id"]].append(scale * math.sqrt((x1 - x0) * (y1 - y0)))
    fewest = min(_FEWEST_BOXES, max(map(len, sides.values()), default=0))
    medians = ((median(x), index) for index, x in sides.items() if len(x) >= fewest)
    return min(medians, default=(math.inf, 0))


def _scaled(cfg: CfgNode, scale: float) -> dict[str, Any]:
    """Return the input sizes times `scale`, and a batch size that takes about the same memory."""
    values: dict[str, Any] = {f"INPUT.{key}": round(scale * cfg.INPUT[key]) for key in _SIZES[1:]}
    values["INPUT.MIN_SIZE_TRAIN"] = tuple(round(scale * x) for x in cfg.INPUT.MIN_SIZE_TRAIN)
    batch = min(cfg.SOLVER.IMS_PER_BATCH, max(int(cfg.SOLVER.IMS_PER_BATCH / scale**2), 2))
    return values | {"SOLVER.IMS_PER_BATCH": batch + -batch % comm.get_world_size()}
