"""`ilod inspect`: what a dataset or a model holds. A dataset or a model folder needs no PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import require_detectron2
from ..checkpoint.manifest import MANIFEST, Manifest
from ..data.summary import inspect_dataset
from ..errors import InputError
from ..experiment.history import read_results
from ..experiment.results import StepScores, best_supported

__all__ = ["inspect"]

_CHECKPOINTS = ".pth", ".pt", ".pkl", ".ckpt", ".safetensors"


def inspect(
    path: str | Path,
    *,
    split: str | None = None,
    new: Sequence[str] | None = None,
    model: str | Path | None = None,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Describe a dataset or a model.

    Args:
        path: a VOC, COCO or YOLO dataset, a model folder, or a Detectron2 checkpoint.
        split: the dataset's split; by default the one to train on.
        new: also count what goes unlabelled if only these of the dataset's classes are labelled.
        model: a detector to estimate the dataset's unlabelled objects with.
        config: the config file or model-zoo name of a checkpoint, in `path` or in `model`.
        class_names: that checkpoint's class names in order, as a list or a file of one a line.

    Returns:
        For a dataset, its "classes", counts and "problems". For a model, its "class_names" and
        "steps", and under "classes" each one's "index", "step", "threshold" and latest "AP50".
    """
    place = Path(path).expanduser()
    if _is_model(place):
        if split or new or model:
            raise InputError(
                f"{path} is a model, but --split, --new and --model are for a dataset."
            )
        return _inspect_model(place, config, class_names)
    if model is not None:
        require_detectron2()
        from ..predictor import Detector
        from .unlabelled import inspect_with_model

        return inspect_with_model(path, Detector.open(model, config, class_names), split, new)
    if config or class_names:
        raise InputError("--config and --class-names describe a --model; give that too.")
    return inspect_dataset(path, split, new)


def _is_model(path: Path) -> bool:
    if path.is_dir():  # A protocol's folder of steps counts, so that it gets a model's error.
        marks = MANIFEST, "model_final.pth", f"step*/{MANIFEST}"
        return any(any(path.glob(mark)) for mark in marks)
    return path.suffix.lower() in _CHECKPOINTS


def _inspect_model(
    path: Path, config: str | Path | None, class_names: str | Path | Sequence[str] | None
) -> dict[str, Any]:
    folder = path.parent if path.name == "model_final.pth" else path
    scores: list[StepScores] = []
    if (folder / MANIFEST).is_file() and class_names is None:
        manifest = Manifest.load(folder / MANIFEST)
        if results := read_results(folder):
            scores = [*results.history, *results.steps]
    else:
        require_detectron2()
        from ..checkpoint.model_files import find_model

        names = find_model(path, config, class_names).class_names
        manifest = Manifest(class_names=names, steps=[{"method": "given", "new_classes": names}])

    learnt_in = [i for i, step in enumerate(manifest.steps) for _ in step["new_classes"]]
    classes = {
        name: {"index": index, "step": step, "threshold": manifest.thresholds.get(name)}
        | _latest_scores(scores, name)
        for index, (name, step) in enumerate(zip(manifest.class_names, learnt_in, strict=False))
    }
    content = {"class_names": manifest.class_names, "classes": classes, "steps": manifest.steps}
    return {"model": str(path)} | content


def _latest_scores(scores: Sequence[StepScores], name: str) -> dict[str, Any]:
    """Return a class's figures at the last step that could score it."""
    last = max((step.step for step in scores if step.class_ap(name) is not None), default=None)
    if (step := best_supported([x for x in scores if x.step == last], name)) is None:
        return dict.fromkeys(["AP50", "forgetting", "objects", "scored_at_step"])
    own = step.per_class[name]
    evidence = {"objects": step.objects(name) or None, "scored_at_step": last}
    return {"AP50": own.AP50, "forgetting": own.forgetting} | evidence
