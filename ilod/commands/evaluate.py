"""`ilod eval`: a model's AP on a dataset, with classes matched by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from ..checkpoint.model_folder import ModelFolder, num_base_classes
from ..config.keys import changed
from ..data import class_key
from ..data.catalog import register
from ..data.protocol import relabel
from ..data.seen import seen_by
from ..data.settings import caps_for
from ..errors import InputError
from ..experiment.plan import require_choices
from ..experiment.results import Scores
from ..predictor import Detector
from ..utils.console import say
from .datasets import labelled_classes, leave_out_seen, load_for_testing, with_groups
from .scoring import pick_thresholds
from .train import AP_RULE, as_settings

__all__ = ["evaluate"]


def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
    ap_rule: str | None = None,
    save_thresholds: bool = False,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Score a model on the images of a dataset that none of its steps was trained on.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        data: a VOC, COCO or YOLO dataset.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        split: by default the validation split. One that is named, and that was trained on in
            full, is scored as it is, and "held_out" is then False.
        rename: new names for the data's classes, such as {"automobile": "car"}.
        ap_rule: "coco", the default, or "voc" for the 11 points of VOC 2007.
        save_thresholds: store each class's best-F1 threshold on these images in the model folder.
        settings: config keys and values in turn.

    Returns:
        AP, precision, recall and F1 in percent, overall and under "per_class"; counts and
        intervals under "evidence"; the "pr_curves"; and the "confusion" matrix.
        A class with no boxes has None, and so has a mean that rests on too few objects.
    """
    settings = [*AP_RULE, *as_settings(settings, {AP_RULE[0]: ap_rule})]
    detector = Detector.open(model, config, class_names, settings, "eval")
    cfg, names = detector.cfg, detector.class_names
    require_choices(cfg)
    folder = ModelFolder.of(cfg.MODEL.WEIGHTS)
    if save_thresholds and (folder is None or folder.class_names != names):
        raise InputError(
            f"--save-thresholds needs a model folder under its own class names, which {model} is "
            "not. `ilod edit MODEL --out DIR` makes one."
        )
    dataset = load_for_testing(data, split, rename or {})
    known, labelled = set(map(class_key, names)), labelled_classes(dataset)
    unknown = [name for name in labelled if class_key(name) not in known]
    if len(unknown) == len(labelled):
        raise InputError(
            f"{data} has no box of a class that the model knows. It has {labelled}, and the model "
            f"{names}. --rename can match them."
        )
    if unknown:
        hint = ". --rename can match them." * (len(labelled) - len(unknown) < len(names))
        say(f"Not scored, as the model does not know them: {', '.join(unknown)}{hint}")

    unseen = leave_out_seen(dataset, seen_by(cfg.MODEL.WEIGHTS))
    if not unseen.records and (split is None or save_thresholds):
        raise InputError(
            f"{data}: the model was trained on all of these images, so they cannot measure it."
        )
    records = with_groups(relabel(unseen if unseen.records else dataset, names))
    num_base, rule = num_base_classes(cfg.MODEL.WEIGHTS, names), cfg.ILOD.PROTOCOL.AP_RULE
    register("ilod_evaluated", lambda: records, names, num_base_classes=num_base, ap_rule=rule)
    detector = Detector(changed(cfg, caps_for(cfg, records, settings[::2], training=False)), names)
    scores = Scores(**detector.evaluate("ilod_evaluated", "Evaluating")[0])
    if save_thresholds and folder and comm.is_main_process():
        folder.save_thresholds(pick_thresholds([scores], detector.thresholds))
        say(f"Saved the best thresholds in {folder.manifest}")
    return scores.without_unsupported_means().as_dict() | {
        "split": dataset.split,
        "images": len(records),
        "held_out": bool(unseen.records),
        "unknown_classes": unknown,
    }
