"""Which settings each command honours. It refuses the others, and never ignores one.

Keys are matched by shell patterns. Only what a user sets for the command in hand is checked: a
config file serves many commands.
"""

from collections.abc import Iterable, Iterator

from detectron2.config import CfgNode

from ..errors import InputError
from .keys import changed, matches

__all__ = ["MEASURING_THRESHOLD", "for_measuring", "require_honoured"]

MEASURING_THRESHOLD = 0.05  # AP and retention see the detections from this score, or a lower one.

_EXPORTING = ["MODEL.*", "INPUT.*_TEST", "INPUT.FORMAT", "TEST.DETECTIONS_*", "ILOD.IMPORTS"]
_DETECTING = [
    *_EXPORTING,
    *("DATALOADER.NUM_WORKERS", "DATASETS.*PROPOSAL*_TEST", "ILOD.PROPOSALS.*", "ILOD.PRECISION"),
    *("ILOD.FAST_KERNELS", "ILOD.CUDA_GRAPHS", "ILOD.TEST_BATCH", "ILOD.FEATURE_CACHE.*"),
]
_SAMPLING = ["*.BATCH_SIZE_PER_IMAGE", "*.POSITIVE_FRACTION", "*.IOU_[TL]*", "*.BOUNDARY_THRESH"]
_LEARNING = ["MODEL.*_TRAIN", "MODEL.*LOSS*", "MODEL.*SMOOTH_L1*", "MODEL.BACKBONE.FREEZE_AT"]
# The keys that each command uses, for the commands that do not train.
_USED = {
    "export": _EXPORTING,
    "edit": _EXPORTING,
    "predict": _DETECTING,
    "eval": [*_DETECTING, "ILOD.PROTOCOL.AP_RULE"],
    "analyze": [*_DETECTING, "INPUT.M*_TRAIN"],
}


def for_measuring(cfg: CfgNode) -> CfgNode:
    """Return a config whose score threshold is low enough for AP and retention."""
    threshold = min(cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, MEASURING_THRESHOLD)
    return changed(cfg, {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": threshold})


def require_honoured(command: str, keys: Iterable[str], cfg: CfgNode) -> None:
    """Refuse a setting that would have no effect.

    Args:
        command: "train", "add", "run", "eval", "predict", "export", "edit" or "analyze".
        keys: those that the user has set.
        cfg: the config with them applied.

    Raises:
        InputError: naming the first such key, and why.
    """
    for key in keys:
        for patterns, reason in _ignored(command, key, cfg):
            if matches(key, patterns):
                raise InputError(f"`ilod {command}` cannot honour {key}: {reason}.")


def _ignored(command: str, key: str, cfg: CfgNode) -> Iterator[tuple[list[str], str]]:
    """Yield the patterns of the keys that a command would ignore, each with the reason."""
    yield ["TEST.AUG.*"], "ilod does no test-time augmentation"
    yield ["SOLVER.AMP.*"], "set ILOD.PRECISION instead"
    if command not in ("run", "train"):
        yield ["MODEL.WEIGHTS"], "the weights are those of MODEL"
    if command != "run":
        yield ["MODEL.ROI_HEADS.NUM_CLASSES"], "the classes follow the model and the data"
    if command in _USED:
        unused = [*_LEARNING, *([] if command == "analyze" else _SAMPLING)]
        yield unused if matches(key, _USED[command]) else ["*"], "it is not used there"
        if command == "eval" and cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST > MEASURING_THRESHOLD:
            yield ["*.SCORE_THRESH_TEST"], f"AP needs the scores from {MEASURING_THRESHOLD} up"
        return

    if cfg.ILOD.SOLVER.DECAY_SHARE > 0:
        schedule = ["SOLVER.STEPS", "SOLVER.GAMMA", "SOLVER.LR_SCHED*", "SOLVER.WARMUP_METHOD"]
        yield schedule, "it needs ILOD.SOLVER.DECAY_SHARE 0"
    if cfg.ILOD.SOLVER.OPTIMIZER != "sgd":
        yield ["SOLVER.MOMENTUM", "SOLVER.NESTEROV"], "it needs ILOD.SOLVER.OPTIMIZER sgd"
    if cfg.MODEL.PROPOSAL_GENERATOR.NAME == "DenseRPN":
        unused = [f"MODEL.RPN{key[1:]}" for key in (*_SAMPLING, "*.SMOOTH_L1_BETA")]
        yield unused, "a DenseRPN learns from every anchor"
    if command != "train":
        yield ["ILOD.INPUT_FROM_DATA.*"], "only `ilod train` chooses the input size"
    if command != "add":
        yield ["ILOD.REPLAY_SHARE"], "only `ilod add` replays images"
    if command == "run":
        if cfg.ILOD.PROTOCOL.INCREMENTS:
            yield ["DATASETS.TRAIN", "DATASETS.TEST"], "the data is that of ILOD.PROTOCOL"
        return
    yield ["OUTPUT_DIR"], "pass --out"
    yield ["DATASETS.TRAIN", "DATASETS.TEST"], "the data is that of DATA and --val"
    if key != "ILOD.PROTOCOL.AP_RULE":
        protocol = ["ILOD.PROTOCOL.*", "ILOD.INCREMENT.*", "ILOD.STEP", "ILOD.BASE_DIR"]
        yield protocol, "only `ilod run` has a protocol"
    if command == "train":
        keys = ["ILOD.METHOD", "ILOD.DISTILL.*", "ILOD.COMPLETION.*", "ILOD.MMA.*"]
        yield keys, "a first detector has no teacher"
