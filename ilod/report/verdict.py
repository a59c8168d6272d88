"""A run's results in a few plain lines, with the one thing to do next."""

import shlex
from collections.abc import Mapping, Sequence
from statistics import fmean

from ..experiment.results import MIN_DETECTIONS, Results, StepScores, best_supported

__all__ = ["look_alike_warning", "verdict"]

_WEAK_AP = 50  # A class with a lower AP50 is not ready,
_UNLEARNT_AP = 25  # and below this one, that matters more than what got worse.
_FALL = 5  # A class has got worse if its AP50 is so many points below its best,
_KEPT = 90  # or if its retention is lower than this.
_CONFUSED = 0.25  # Two classes are confused if this share of one's objects goes to the other.
_NAMED = 4  # A line names at most so many classes.


def verdict(results: Results, model: str = "MODEL") -> dict[str, str]:
    """Sum up the last step of a run.

    Args:
        results: the run's results.
        model: what to call the model folder in a command.

    Returns:
        Sentences by heading: "At risk" if an old class may have been lost unseen, "Failed" if a
        gate did, "Learnt", "Worse" unless it is a first step, "Unproven", and "Next" unless it is
        a protocol. There are none for an edited model.
    """
    if not results.taught_classes:
        return {}
    facts = _Facts(results)
    lines = {
        "At risk": look_alike_warning(facts.at_risk) if facts.at_risk else "",
        "Failed": " ".join(results.shortfalls.values()),
        "Learnt": facts.learnt(),
        "Worse": facts.got_worse() if facts.earlier else "",
        "Unproven": facts.unproven(),
        "Next": facts.advice(shlex.quote(model)) if results.class_names else "",
    }
    return {heading: text for heading, text in lines.items() if text}


def look_alike_warning(look_alikes: Mapping[str, Sequence[str]]) -> str:
    """Warn that some old classes may be lost, given the new classes that look like each."""
    old = _listed(list(look_alikes))
    new = _listed(list(dict.fromkeys(name for own in look_alikes.values() for name in own)))
    return (
        f"The previous model takes {new} for {old}, and too few images here show whether {old} "
        f"will survive. Pass --replay with some images of {old}, labelled or not, and --check with "
        "others to measure it."
    )


def _listed(items: Sequence[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return separator.join(items[:_NAMED]) + more


class _Facts:
    """What a run shows of each class, on the dataset that has most of its objects."""

    def __init__(self, results: Results) -> None:
        self.results, self.taught = results, results.taught_classes
        names = results.class_names or list(results.steps[-1].per_class)
        added = self.taught if results.new_classes is None else results.new_classes
        self.earlier = [name for name in names if name not in added]
        sets = {name: best_supported(results.last_steps, name) for name in names}
        self.sets: dict[str, StepScores] = {name: x for name, x in sets.items() if x}
        self.ap = {name: x.class_ap(name) or 0 for name, x in self.sets.items()}
        self.proven = [name for name, x in self.sets.items() if x.is_supported(name)]
        self.refuted = results.retention.refuted if results.retention else {}
        judged = {*self.proven, *(name for name in self.refuted if name not in self.ap)}
        self.too_few = [name for name in self.taught if name not in judged]
        falls = {x: results.fall(self.sets[x], x) for x in self.earlier if x in self.proven}
        self.falls = {name: fall for name, fall in falls.items() if fall is not None}
        shares = results.retention.per_class if results.retention else {}
        self.kept = {
            k: x.retention or 0 for k, x in shares.items() if x.detections >= MIN_DETECTIONS
        }
        harm = {name: fall / _FALL for name, fall in self.falls.items() if fall >= _FALL}
        for name, kept in self.kept.items():
            if kept < _KEPT:
                harm[name] = max(harm.get(name, 0), (100 - kept) / (100 - _KEPT))
        self.worse = sorted(harm, key=lambda name: -harm[name])
        self.untested = [x for x in self.earlier if x not in self.falls and x not in self.kept]
        alike = {} if results.replayed else results.look_alikes
        self.at_risk = {old: new for old, new in alike.items() if old in self.untested}

    def learnt(self) -> str:
        scored = sorted((x for x in self.taught if x in self.ap), key=lambda x: -self.ap[x])
        if not scored:
            return self._corrected() or f"{_listed(self.taught)}, with no AP to say how well."
        if len(scored) <= _NAMED:
            return "; ".join(map(self._quality, scored)) + "."
        mean = fmean(self.ap[name] for name in scored)
        best, worst = self._quality(scored[0]), self._quality(scored[-1])
        return (
            f"{len(scored)} classes, with a mean AP50 of {mean:.0f}. Best: {best}. Worst: {worst}."
        )

    def _corrected(self) -> str:
        counts = [(name, *self.refuted[name]) for name in self.taught if name in self.refuted]
        parts = [f"{name} went from {before} to {after}" for name, before, after in counts]
        return f"The false detections of {_listed(parts, '; of ')}." if parts else ""

    def _quality(self, name: str) -> str:
        scores, text = self.sets[name].per_class[name], f"{name} has AP50 {self.ap[name]:.0f}"
        found = f"{scores.found} of {self.sets[name].objects(name)} found, {scores.false} false"
        return text if scores.found is None else f"{text} ({found})"

    def got_worse(self) -> str:
        retention, sentences = self.results.retention, []
        if self.worse:
            sentences.append(_listed(list(map(self._harm, self.worse)), "; ") + ".")
        elif self.falls or self.kept:
            sentences.append("Nothing, among the classes that could be measured.")
        else:
            sentences.append("Unknown, as no earlier class could be measured.")
        if self.falls and not self.worse:
            sentences.append(f"None is {_FALL} points of AP50 below its best.")
        if retention and 0 < retention.detections < MIN_DETECTIONS:
            sentences.append("The previous model detects too little here to measure retention.")
        elif retention and retention.retention is not None:
            text = f"Retention is {retention.retention:.0f}% of {retention.detections} detections"
            cause = f", mostly as {retention.added} were added" if self._adds_too_many() else ""
            sentences.append(f"{text}{cause}.")
        return " ".join(sentences)

    def _adds_too_many(self) -> bool:
        """Return whether retention is low, and more for added detections than for lost ones."""
        share = self.results.retention
        if not (share and share.added and share.detections >= MIN_DETECTIONS):
            return False
        kept = (share.retention or 0) / 100 * (share.detections + share.added)
        is_low = (share.retention or 0) < _KEPT or "min_retention" in self.results.shortfalls
        return is_low and share.added > share.detections - kept

    def _harm(self, name: str) -> str:
        parts = []
        if (fall := self.falls.get(name, 0)) >= _FALL:
            parts.append(f"has AP50 {self.ap[name]:.0f}, which is {fall:.0f} below its best")
        if self.kept.get(name, 100) < _KEPT:
            parts.append(f"has a retention of {self.kept[name]:.0f}%")
        return f"{name} {', and '.join(parts)}"

    def unproven(self) -> str:
        sentences = []
        if self.too_few:
            sentences.append(f"Too few validation objects to judge {_listed(self.too_few)}.")
        if self.untested:
            sentences.append(f"Too little to tell whether {_listed(self.untested)} got worse.")
        if self.results.retention and self.results.retention.trial:
            sentences.append("Retention is that of a trial model, as this one saw every image.")
        if not sentences:
            sentences.append("No class lacks evidence.")
        if any(step.thresholds == "picked here" for step in self.results.last_steps):
            sentences.append("Found and false are at thresholds picked on the same images.")
        return " ".join(sentences)

    def advice(self, model: str) -> str:
        """Return the most urgent thing to do: mend, improve, measure, or else ship."""
        judged = [name for name in self.taught if name in self.proven]
        few, failed = self.too_few, self.results.shortfalls
        weakest = min(judged, key=lambda name: self.ap[name], default=None)
        has_failed = "min_ap" in failed and not few
        if weakest and (has_failed or (self.ap[weakest] < _UNLEARNT_AP and not failed)):
            return self._improve(weakest, model)
        if self._adds_too_many():
            return (
                f"Put images without any {_listed(self.taught)} among the training images, with no "
                "labels, and add again. They teach it what to leave alone."
            )
        lowest = min(self.kept, key=lambda name: self.kept[name], default=None)
        if name := next(iter(self.worse), lowest if "min_retention" in failed else None):
            return (
                f"Label every {name} in the training images too, and add again."
                if self.results.replayed
                else f"Add again with --replay and some images of {name}, labelled or not."
            )
        if self.at_risk:
            names = _listed(list(self.at_risk))
            return f"Add again with --replay and --check, each with other images of {names}."
        if weakest and self.ap[weakest] < _WEAK_AP:
            return self._improve(weakest, model)
        if few:
            return (
                f"Label more images of {_listed(few)}, or pass --val with some, and run it again."
            )
        if self.untested or failed:
            names = _listed(self.untested or self.earlier)
            return f"Run it again with --check and a folder of images of {names}, labelled or not."
        return f"Try it on your own images: ilod predict {model} IMAGES --threshold auto"

    def _improve(self, name: str, model: str) -> str:
        if confusion := self.sets[name].confusion:
            counts = confusion.counts[confusion.classes.index(name)]
            others = {x: n for x, n in zip(confusion.classes, counts, strict=False) if x != name}
            other = max(others, key=lambda x: others[x], default=None)
            if other and others[other] >= _CONFUSED * sum(counts):
                merge = shlex.quote(f"{other},{name}={other}")
                return (
                    f"{others[other]} of {sum(counts)} {name} objects are taken for {other}, so "
                    f"label more of both. If they are one thing: ilod edit {model} --out DIR "
                    f"--merge {merge}"
                )
        return f"Label more images of {name}, the weakest class, or train longer with --iters."
