"""A model's scores through its steps, which each training hands on to the next.

`ilod add` scores the previous and the new model on the same images. Earlier steps may have been
scored on others, and APs on different images cannot be subtracted. So each class carries along how
far it is below its best, and each step adds its own change to that.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from ..checkpoint.manifest import MANIFEST, Manifest
from ..errors import InputError
from ..utils.files import digest
from .results import Results, StepScores, best_supported

__all__ = ["earlier_bests", "inherit", "model_id", "read_results", "with_classes"]

logger = logging.getLogger(__name__)

_BULKY = {"pr_curves", "confusion", "errors", "folder"}  # These stay in the step's own results.


def model_id(weights: Path) -> str:
    """Return what `Results.lineage` knows a model by: the start of its checkpoint's SHA-256."""
    return digest(weights)[:16]


def read_results(folder: Path) -> Results | None:
    """Read the results in a model folder, with the model's own step numbers and base classes.

    Returns:
        None if the folder has no usable results of its model.
    """
    if not (file := folder / "results.json").is_file():
        return None
    manifest = Manifest.load(folder / MANIFEST)
    try:
        results = Results.load(file)
    except InputError as error:
        logger.warning("%s Going on without the earlier scores.", error)
        return None
    last = results.steps[-1] if results.steps else None
    if (list(last.per_class) if last else results.class_names) != manifest.class_names:
        return None
    if last and (shift := len(manifest.steps) - 1 - last.step) > 0:
        # Version 0.1.0 took the previous model for step 0, and all its classes for the base.
        same = {name: name for name in manifest.class_names}
        renumbered = [x.model_copy(update={"step": x.step + shift}) for x in results.steps]
        results.steps = [with_classes(x, same, manifest, regroup=True) for x in renumbered]
    return results


def inherit(folder: Path) -> tuple[list[str], list[StepScores]]:
    """Return the `lineage` and the `history` that a model folder hands on to the next model."""
    own = model_id(folder / "model_final.pth")
    if (results := read_results(folder)) is None:
        return [own], []
    known = {_key(step) for step in results.history}
    steps = [*results.history, *(step for step in results.steps if _key(step) not in known)]
    light = [StepScores(**x.model_dump(exclude_unset=True, exclude=_BULKY)) for x in steps]
    return [*results.lineage[:-1], own], sorted(light, key=lambda step: step.step)


def _key(step: StepScores) -> tuple[int, str, str]:
    return step.step, step.images_hash or step.dataset, step.ap_rule


def earlier_bests(history: Sequence[StepScores], before: StepScores) -> dict[str, float]:
    """Find each class's best AP50 before the previous step, on the scale of some images.

    Args:
        history: the scores of the earlier steps, on whichever images.
        before: the previous model's scores on the images in hand.

    Returns:
        The best by class name, for the classes of which the history says anything.
    """
    bests = {}
    for name, scores in before.per_class.items():
        measured = [step for step in history if step.class_ap(name) is not None]
        if scores.AP50 is None or not measured:
            continue
        alike = [x for x in measured if x.is_on_same_objects(before, name)]
        candidates = [_best_so_far(x, name) for x in alike if x.step < before.step]
        latest = [x for x in measured if x.step == measured[-1].step]
        carrier = best_supported([x for x in latest if x in alike] or latest, name)
        if carrier and (fall := carrier.per_class[name].forgetting) is not None:
            # A rise at a step before the previous one made that step the best.
            candidates.append(scores.AP50 + (fall if carrier.step == before.step else max(fall, 0)))
        if candidates:
            bests[name] = max(candidates)
    return bests


def _best_so_far(step: StepScores, name: str) -> float:
    return (step.class_ap(name) or 0) + max(step.per_class[name].forgetting or 0, 0)


def with_classes(
    step: StepScores, names: Mapping[str, str], manifest: Manifest, regroup: bool = False
) -> StepScores:
    """Restate a step's scores for the classes that a model has now.

    Args:
        step: the scores as they were measured.
        names: today's name of each class whose scores still hold, by its name then.
        manifest: today's model.
        regroup: whether `step` took other classes for the old ones than those of the base.

    Returns:
        A copy. Means that have lost or gained a class are taken again, and have no intervals.
    """
    content = step.as_dict()
    content["new_classes"] = manifest.steps[step.step]["new_classes"]
    for holder in content, content.get("evidence") or {"per_class": {}}:
        holder["per_class"] = {names[k]: x for k, x in holder["per_class"].items() if k in names}
    per_class, base = content["per_class"], manifest.steps[0]["new_classes"]
    if len(per_class) == len(step.per_class) and not regroup:
        return StepScores(**content)

    groups = {"": list(per_class), "old": [x for x in per_class if x in base]}
    groups["new"] = [name for name in per_class if name not in base]
    for key in [key for key, value in content.items() if isinstance(value, float)]:
        group = next((x for x in ("old", "new") if key.endswith(f"_{x}")), "")
        values = [per_class[name].get(key.removesuffix(f"_{group}")) for name in groups[group]]
        known = [value for value in values if value is not None]
        content[key] = fmean(known) if known else None
    if evidence := content.get("evidence"):
        for group, members in groups.items():
            supports = [evidence["per_class"][name] for name in members]
            evidence[group or "all"] = {
                "objects": sum(x["objects"] for x in supports),
                "images": max((x["images"] for x in supports), default=0),  # At least so many.
                "intervals": {},
            }
    return StepScores(**content)
