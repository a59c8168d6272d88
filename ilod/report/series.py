"""Finding the results of runs, and grouping the runs that differ only in their seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from ..errors import InputError
from ..experiment.results import Results, StepScores

__all__ = ["Estimate", "Run", "Series", "estimate", "group_runs", "read_runs"]

_SEED = re.compile(r"seed\d+")


class Estimate(NamedTuple):
    """A mean over seeds, with the sample standard deviation if there are several."""

    mean: float
    spread: float | None

    def __str__(self) -> str:
        return f"{self.mean:z.1f}" + ("" if self.spread is None else f" ± {self.spread:.1f}")


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """Average the values that are not None. Return None if there are none."""
    known = [value for value in values if value is not None]
    return Estimate(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


class Run(NamedTuple):
    """A results file, and its model's steps on one of its test sets."""

    file: Path  # Absolute, with no links.
    results: Results
    steps: list[StepScores]  # Those of its history first, which may be on other images.

    @property
    def steps_on_other_images(self) -> list[int]:
        """Return the numbers of the earlier steps that are not known to share the last's images."""
        last = self.steps[-1].images_hash
        earlier = [x for x in self.steps[:-1] if x in self.results.history]
        return [x.step for x in earlier if last is None or x.images_hash != last]


@dataclass
class Series:
    """The runs of one method on one protocol and test set, one for each seed."""

    name: str
    runs: list[Run]

    @property
    def steps(self) -> list[StepScores]:
        """Return the first seed's steps, for what all seeds have in common."""
        return self.runs[0].steps

    @property
    def class_names(self) -> list[str]:
        """Return the classes that some step has an AP for, or all of them if none has."""
        names = dict.fromkeys(name for step in self.steps for name in step.per_class)
        scored = {name for step in self.steps for name in step.scored_classes}
        return [name for name in names if name in scored or not scored]

    def seeds(self, index: int) -> list[StepScores]:
        """Return every seed's scores at a position in `steps`."""
        return [run.steps[index] for run in self.runs]

    def class_ap(self, index: int, name: str) -> Estimate | None:
        """Return a class's AP50 at a position in `steps`, averaged over the seeds."""
        return estimate(x.per_class[name].AP50 for x in self.seeds(index) if name in x.per_class)

    def changes(self) -> list[tuple[str, float]]:
        """Return each class's AP50 at the last step minus its best before, the worst first."""
        changes = []
        for name in self.class_names:
            falls = (run.results.fall(run.steps[-1], name) for run in self.runs)
            if fall := estimate(falls):
                changes.append((name, -fall.mean))
        return sorted(changes, key=lambda change: change[1])


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read some results, and return a run for each file and test set.

    Args:
        paths: each is a results file, a run's folder, or a folder somewhere above several runs.
            A model that another of them grew from is shown only as a step of that one.
    """
    if not paths:
        raise InputError("Name at least one run to report on.")
    runs = []
    for file in dict.fromkeys(file.resolve() for path in paths for file in _find_results(path)):
        results = Results.load(file)
        # Every step has an entry for each test set, in the same order.
        steps = sorted(results.steps, key=lambda step: step.step)
        count = len(results.last_steps) or 1
        runs += [Run(file, results, _line(results, steps[i::count])) for i in range(count)]
    scored = [run.results.lineage for run in runs if run.steps]
    ancestors = {tuple(lineage[:end]) for lineage in scored for end in range(1, len(lineage))}
    runs = [run for run in runs if tuple(run.results.lineage) not in ancestors]
    if unscored := [run.file for run in runs if not run.steps]:
        raise InputError(f"{unscored[0]} has no scores to report on.")
    return runs


def _line(results: Results, own: list[StepScores]) -> list[StepScores]:
    """Return one entry for each of a model's steps: of `own` where it has any AP, or else older."""
    line = {step.step: step for step in own}
    images = own[-1].images_hash if own else None
    for number in {step.step for step in results.history}:
        if number not in line or not line[number].scored_classes:
            entries = (step for step in results.history if step.step == number)
            line[number] = max(
                entries, key=lambda x: (len(x.scored_classes), x.images_hash == images)
            )
    return [line[number] for number in sorted(line)]


def _find_results(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    for file in path, path / "results.json":
        if file.is_file():
            return [file]
    if files := sorted(path.rglob("results.json")):
        return files
    raise InputError(f"{path} holds no results.json, and nor do the folders in it.")


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Group runs by method, protocol and test set, and give each group a name of its own."""
    groups = _split(runs, _experiment)
    # Runs with the same seed differ in something else, as in an ablation, so they are kept apart.
    for key in (lambda run: _SEED.sub("seed*", str(run.file))), id:
        groups = [part for group in groups for part in _split_repeated_seeds(group, key)]
    series = [Series(_method(group[0].results), group) for group in groups]

    root = Path(os.path.commonpath([run.file.parent for run in runs]))
    details: list[Callable[[Series], str]] = [  # These tell apart the series of one method.
        lambda one: _folder(one, root),
        lambda one: one.steps[-1].dataset,
        lambda one: one.runs[0].file.name,
    ]
    for detail in details:
        counts = Counter(one.name for one in series)
        alike = Counter((one.name, detail(one)) for one in series)
        for one in series:
            if alike[one.name, detail(one)] < counts[one.name]:
                one.name += f" ({detail(one)})"
    return series


def _method(results: Results) -> str:
    return results.method or ("base" if results.class_names else "given weights")


def _folder(series: Series, root: Path) -> str:
    folder = series.runs[0].file.parent.relative_to(root).as_posix()
    return _SEED.sub("seed*", folder) if len(series.runs) > 1 else folder


def _split(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _split_repeated_seeds(runs: list[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    return _split(runs, key) if len({run.results.seed for run in runs}) < len(runs) else [runs]


def _experiment(run: Run) -> Hashable:
    steps = ((x.step, x.dataset, x.ap_rule, x.proposals, *x.per_class) for x in run.steps)
    return run.results.method, *steps
