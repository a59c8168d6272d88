"""The experiments of Peng, Zhao and Lovell (2020), with the figures that we know of them.

The paper's text gives gains in points. Its tables' absolute figures are at second hand.
"""

from dataclasses import dataclass, field

__all__ = ["ANCHORS", "DETECTION_MS", "EXPERIMENTS", "NO_FEATURE", "UNLABELLED", "Experiment"]

# Figure 3, by which of its image's two classes is the new one.
_IMAGE = {"anchors": 8874, "positives_if_all_labelled": 26, "negatives_if_all_labelled": 7307}
_COUNTS = "positives", "negatives", "false_negatives", "false_negative_percent"
ANCHORS = {
    "horse": _IMAGE | dict(zip(_COUNTS, (22, 7476, 4, 0.05), strict=True)),
    "person": _IMAGE | dict(zip(_COUNTS, (4, 8705, 22, 0.25), strict=True)),
}
# Section 6.5, on VOC 2007 trainval.
UNLABELLED = {
    "person": {
        "images": 2008,
        "missing_objects": 3641,
        "missing_percent": 40.87,
        "old_categories": 19,
    },
    "aeroplane": {"images": 238, "missing_objects": 55},
    "tvmonitor": {
        "images": 256,
        "missing_objects": 408,
        "missing_percent": 60.40,
        "old_categories": 9,
    },
}
# Section 6.6: the original ILOD and Faster ILOD, with ResNet-50 on a Tesla V100.
DETECTION_MS = 1396.66, 109.52

NO_FEATURE = "faster_ilod, no feature term"
_ORIGINAL, _ILOD, _FASTER = _THREE = "original_ilod", "ilod", "faster_ilod"


@dataclass(frozen=True)
class Experiment:
    """One protocol of the paper, the methods that it compares, and their published figures."""

    config: str  # In configs/paper/.
    methods: tuple[str, ...] = _THREE
    # By method and metric, after the last step.
    scores: dict[tuple[str, str], float] = field(default_factory=dict)
    # By the better method, the other and the metric: the mean over the steps that add classes.
    gains: dict[tuple[str, str, str], float] = field(default_factory=dict)


def _table1(config: str, gain: float, **faster: float) -> Experiment:
    scores = {(_FASTER, key): x for key, x in faster.items()} | {("joint", "AP50"): 69.5}
    methods = *_THREE, NO_FEATURE, "joint"
    return Experiment(config, methods, scores, {(_ILOD, _ORIGINAL, "AP50"): gain})


def _gains(metric: str, *points: float) -> dict[tuple[str, str, str], float]:
    pairs = (_FASTER, _ORIGINAL), (_FASTER, _ILOD), (_ILOD, _ORIGINAL)
    return {(*pair, metric): value for pair, value in zip(pairs, points, strict=False)}


EXPERIMENTS = {
    "figure1": [
        Experiment("15+1x5", ("finetune", _FASTER, "joint"), {("joint", "AP50"): 69.5}),
    ],
    "table1": [
        _table1("19+1", 0.45, AP50=68.5),
        _table1("15+5", 3.63, AP50_old=71.6, AP50_new=56.9, AP50=67.9),
        _table1("10+10", 0.11, AP50_old=69.8, AP50_new=54.5, AP50=62.1),
    ],
    "table2": [
        Experiment(f"coco_{name}", gains={(_ILOD, _ORIGINAL, "AP50"): gain})
        for name, gain in (("75+5", 4.1), ("70+10", 3.3), ("40+40", 3.0))
    ],
    "table3": [
        Experiment("19+1_tvmonitor", (_ILOD, _FASTER), {(_FASTER, "AP50"): 68.5}),
        Experiment("19+1_aeroplane", (_ILOD, _FASTER)),
        Experiment("19+1_person", (_ILOD, _FASTER)),
    ],
    "figure5": [
        Experiment("15+1x5", gains=_gains("AP50", 3.44, 2.12, 1.32)),
        Experiment("10+2x5", gains=_gains("AP50", 5.78, 1.67, 4.11)),
        Experiment("5+5x3", gains=_gains("AP50", 1.61, 0.83, 0.79)),
    ],
    "figure6": [
        Experiment("coco_75+1x5", gains=_gains("AP50", 5.92, 2.74, 3.2) | _gains("AP", 1.88, 1.53)),
    ],
}
