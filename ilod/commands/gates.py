"""Whether a new model reaches the levels of --min-ap and --min-retention."""

from statistics import fmean
from typing import Any

from ..errors import InputError
from ..experiment.results import MIN_DETECTIONS, Results, best_supported, is_enough

__all__ = ["ap_shortfalls", "require_levels", "retention_shortfalls", "shortfalls"]


def require_levels(**levels: float | None) -> None:
    """Refuse a level that is not a percentage, or that is likely to be meant as a share."""
    for name, level in levels.items():
        if level is not None and not (level == 0 or 1 <= level <= 100):
            raise InputError(f"{name} is {level}. Give a percentage from 1 to 100, such as 90.")


def shortfalls(
    results: Results, min_ap: float | None, min_retention: float | None
) -> dict[str, str]:
    """Return a sentence for each level, in percent, that is given and is not reached."""
    sentences = {}
    if min_ap and (causes := ap_shortfalls(results, min_ap)):
        sentences["min_ap"] = f"AP50 is not {min_ap:g}: {'; '.join(causes)}."
    retention = results.retention.as_dict() if results.retention else {}
    if min_retention and (causes := retention_shortfalls(retention, min_retention)):
        sentences["min_retention"] = f"Retention is not {min_retention:g}%: {'; '.join(causes)}."
    return sentences


def ap_shortfalls(results: Results, level: float) -> list[str]:
    """List the ways in which the AP50 of the classes that were taught falls below `level`.

    A class with too few objects cannot fail by itself, but counts in the mean. What cannot be
    measured does not pass.
    """
    sets = {name: best_supported(results.last_steps, name) for name in results.taught_classes}
    if unmeasured := [repr(name) for name, scores in sets.items() if scores is None]:
        return [f"no validation image shows {', '.join(unmeasured)}; pass --val with some that do"]
    supports = [x.evidence.per_class[name] for name, x in sets.items() if x and x.evidence]
    objects, images = sum(x.objects for x in supports), max(x.images for x in supports)
    if not is_enough(objects, images):
        return [f"the validation objects, {objects}, are too few to tell; pass --val with more"]
    by_class = {name: x.class_ap(name) or 0 for name, x in sets.items() if x}
    values = {"on average": fmean(by_class.values())} if len(sets) > 1 else {}
    values |= {f"for {k!r}": by_class[k] for k, x in sets.items() if x and x.is_supported(k)}
    return [f"{ap:.1f} {what}" for what, ap in values.items() if ap < level]


def retention_shortfalls(retention: dict[str, Any], level: float) -> list[str]:
    """List the ways in which a retention falls below `level` percent, if there are any."""
    if not retention.get("detections"):
        return ["the previous model detects nothing here; pass --check with images where it does"]
    shares = {"overall": retention} | {
        f"of {name!r}": share
        for name, share in retention["per_class"].items()
        if share["detections"] >= MIN_DETECTIONS
    }
    return [f"{x['retention']:.1f}% {what}" for what, x in shares.items() if x["retention"] < level]
