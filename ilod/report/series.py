"""Runs that differ in their seed alone, taken together."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from .runs import Run, Step
from .terminal import objects, supported

__all__ = ["Estimate", "Series", "estimate", "group_runs"]

_SEED = re.compile(r"seed\d+")


class Estimate(NamedTuple):
    mean: float
    spread: float | None  # The sample standard deviation; None for a single value.

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.spread is None else f" ± {self.spread:.1f}")


def estimate(values: Iterable[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    return Estimate(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


class Trial(NamedTuple):
    """A run's steps on one of its test sets."""

    run: Run
    steps: list[Step]


@dataclass
class Series:
    """One method on one protocol. Steps are addressed by their position."""

    name: str
    trials: list[Trial]

    @property
    def steps(self) -> list[Step]:
        """Those of the first seed, for what all seeds have in common."""
        return self.trials[0].steps

    @property
    def class_names(self) -> list[str]:
        """Those that are scored at some step. A user's test set may lack all the old ones."""
        scores = [item for step in self.steps for item in step.per_class.items()]
        scored = {name for name, score in scores if score.AP50 is not None}
        return [name for name in dict(scores) if name in scored or not scored]

    def metric(self, index: int, key: str) -> Estimate | None:
        return estimate(getattr(trial.steps[index], key) for trial in self.trials)

    def class_ap(self, index: int, name: str) -> Estimate | None:
        scores = (trial.steps[index].per_class.get(name) for trial in self.trials)
        return estimate(score.AP50 for score in scores if score)

    def figure(self, index: int, key: str, name: str | None = None) -> Estimate | str | None:
        """Return a mean, or a class's AP50, with its interval or with its spread over seeds."""
        step = self.steps[index]
        value = self.metric(index, key) if name is None else self.class_ap(index, name)
        if len(self.trials) > 1 or (name is not None and name not in step.per_class):
            return value
        text = supported(step.model_dump(), key, name)
        return None if text == "n/a" else text

    def objects(self, index: int, name: str | None = None) -> int | str | None:
        """Return the number of objects behind a step's means, or behind a class's AP."""
        step = self.steps[index]
        if name is None:
            return objects(step.model_dump())
        own = step.evidence.per_class.get(name) if step.evidence else None
        return own.objects if own else None

    def changes(self) -> list[tuple[str, float]]:
        """Each class's AP50 at the last step minus its first known one, the worst first."""
        changes = []
        for name in self.class_names:
            *earlier, last = (self.class_ap(index, name) for index in range(len(self.steps)))
            if last and (first := next(filter(None, earlier), None)):
                changes.append((name, last.mean - first.mean))
        return sorted(changes, key=lambda change: change[1])

    def retention(self) -> Estimate | None:
        found = (trial.run.results.retention for trial in self.trials)
        return estimate(retention.retention for retention in found if retention)


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Runs with equal seeds differ in something else, so their folders then tell them apart."""
    groups = _split([trial for run in runs for trial in _trials(run)], _experiment)
    for key in _folder_of_any_seed, id:
        groups = [
            part
            for group in groups
            for part in (_split(group, key) if _repeats_a_seed(group) else [group])
        ]
    series = [Series(group[0].run.results.method or "given weights", group) for group in groups]

    root = Path(os.path.commonpath([run.file.parent for run in runs]))
    details: list[Callable[[Series], str]] = [  # To tell apart series of one method.
        lambda one: _folder(one, root),
        lambda one: one.steps[-1].dataset,
        lambda one: one.trials[0].run.file.name,
    ]
    for detail in details:
        counts = Counter(one.name for one in series)
        alike = Counter((one.name, detail(one)) for one in series)
        for one in series:
            if alike[one.name, detail(one)] < counts[one.name]:
                one.name += f" ({detail(one)})"
    return series


def _folder(series: Series, root: Path) -> str:
    folder = series.trials[0].run.file.parent.relative_to(root).as_posix()
    return _SEED.sub("seed*", folder) if len(series.trials) > 1 else folder


def _trials(run: Run) -> list[Trial]:
    """A step has a row for each test set, in the same order at every step."""
    seen: Counter[int] = Counter()
    trials: dict[int, Trial] = {}
    for step in run.results.steps:
        trials.setdefault(seen[step.step], Trial(run, [])).steps.append(step)
        seen[step.step] += 1
    return list(trials.values())


def _split(trials: list[Trial], key: Callable[[Trial], Hashable]) -> list[list[Trial]]:
    groups: dict[Hashable, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key(trial), []).append(trial)
    return list(groups.values())


def _experiment(trial: Trial) -> Hashable:
    steps = ((x.step, x.dataset, x.ap_rule, x.proposals, *x.per_class) for x in trial.steps)
    return trial.run.results.method, *steps


def _folder_of_any_seed(trial: Trial) -> Hashable:
    return _SEED.sub("seed*", str(trial.run.file))


def _repeats_a_seed(trials: list[Trial]) -> bool:
    return len({trial.run.results.seed for trial in trials}) < len(trials)
