"""The tables of results. The terminal, the page, Markdown and LaTeX all show these."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..experiment.results import Results, Retention, Scores, StepScores, best_supported
from .series import Estimate, Series, estimate

__all__ = [
    "ScoredModel",
    "Table",
    "ap_unit",
    "cell",
    "class_table",
    "error_table",
    "metric_table",
    "outcome_table",
    "precision_table",
    "retention_notes",
    "retention_table",
    "series_models",
    "summary_table",
    "threshold_cell",
]

# Each of these maps the keys of the results to column headings.
_ERRORS = {
    "found": "found",
    "wrong_class": "wrong class",
    "missed_by_rpn": "no proposal",
    "missed_by_head": "low score",
    "badly_placed": "misplaced",
    "confused_with_old": "on old",
    "confused_with_new": "on new",
    "on_background": "on nothing",
}
_METRICS = {"AP50": "AP50", "AP50_all_point": "AP50, all-point", "AP75": "AP75", "AP": "AP50 to 95"}
_MEANS = {"AP50_old": "old", "AP50_new": "new", "AP50": "all", "AP50_all_point": "all-point"}
_GROUPS = {"AP50_old": "mean of old", "AP50_new": "mean of new", "AP50": "mean of all"}
_RATES = "precision", "recall", "F1"
_THRESHOLDS = {
    "default": "score 0.5, as the model has no thresholds",
    "stored": "the thresholds that were picked on the model's validation images, or else 0.5",
    "picked here": "the thresholds with the best F1, which were picked on these same images",
}
_COCO_MEANS = {"AP_old": "AP old", "AP_new": "AP new", "AP": "AP all"}


class Table(NamedTuple):
    """A table whose first column is text, and whose other columns are figures."""

    title: str
    header: list[str]
    rows: list[list[str]]


class ScoredModel(NamedTuple):
    """A model as a row or a column of a table, with its scores under each seed."""

    name: str
    seeds: Sequence[Scores]
    retention: Estimate | None = None

    def score(self, key: str, name: str | None = None) -> str:
        """Format a score with its 95% interval, as "71.8 (65-78)", or with its spread over seeds.

        Args:
            key: a field of `Scores`, such as "AP50_new".
            name: a class, for that class's score in place of the mean.
        """
        if name is not None and name not in self.seeds[0].per_class:
            return ""  # The model does not have this class.
        scores = [seed if name is None else seed.per_class.get(name) for seed in self.seeds]
        value = estimate(getattr(one, key, None) for one in scores)
        support = self.seeds[0].support(key, name)
        if len(self.seeds) > 1 or not support or not support.objects or key == "forgetting":
            return cell(value)
        if value is None:
            return "too few" if key in self.seeds[0].model_fields_set else "n/a"
        interval = support.intervals.get(key.removesuffix("_old").removesuffix("_new"))
        return f"{value} ({interval[0]:.0f}-{interval[1]:.0f})" if interval else str(value)

    def objects(self) -> str | None:
        """Format the numbers of old and new objects behind the means, as "120 + 35"."""
        evidence = self.seeds[0].evidence
        if evidence and evidence.old and evidence.new and evidence.new.objects:
            return f"{evidence.old.objects} + {evidence.new.objects}"
        return str(evidence.all.objects) if evidence else None


def series_models(series: Sequence[Series], every_step: bool = False) -> list[ScoredModel]:
    """Return the model of each series' last step, or of every step."""
    models = []
    for one in series:
        retention = estimate(x.results.retention.retention for x in one.runs if x.results.retention)
        last = len(one.steps) - 1
        for index in range(0 if every_step else last, last + 1):
            name = f"{one.name}, step {one.steps[index].step}" if every_step else one.name
            models.append(ScoredModel(name, one.seeds(index), retention if index == last else None))
    return models


def cell(value: Any) -> str:
    """Format a value for a table: a float to one decimal, and None as "n/a"."""
    if value is None:
        return "n/a"
    return f"{value:z.1f}" if isinstance(value, float) else str(value)


def threshold_cell(threshold: float | None) -> str:
    """Format a score threshold, which may be very near 1."""
    return "n/a" if threshold is None else f"{threshold:.3f}"


def ap_unit(*rules: str) -> str:
    """Say what a table's AP is measured in, given the AP rules of its models."""
    names = {"voc": "11-point", "coco": "COCO's rule"}
    return " or ".join(names[rule] for rule in dict.fromkeys(rules)) + ", %"


def summary_table(models: Sequence[ScoredModel], when: str) -> Table:
    """Tabulate the mAP, a row for each model. A column that is all n/a is left out.

    Args:
        models: the rows.
        when: the end of the title, such as "after the last step".
    """
    firsts = [model.seeds[0] for model in models]
    rules = [scores.ap_rule for scores in firsts]
    means = _MEANS | (_COCO_MEANS if "coco" in rules else {}) | {"forgetting": "forgetting"}
    rows = [
        {heading: model.score(key) for key, heading in means.items()}
        | {"retention": model.retention, "objects": model.objects()}
        | {"step": getattr(first, "step", None), "classes": len(first.per_class)}
        | {"seeds": len(model.seeds)}
        for model, first in zip(models, firsts, strict=True)
    ]
    header = [key for key in rows[0] if any(cell(row[key]) != "n/a" for row in rows)]
    title = f"Mean AP50 ({ap_unit(*rules)}) {when}"
    if "coco" in rules:
        title += "; AP is over IoU 0.5 to 0.95"
    if any(len(model.seeds) == 1 and model.seeds[0].evidence for model in models):
        title += "; 95% intervals in brackets"
    for source in dict.fromkeys(scores.proposals for scores in firsts if scores.proposals):
        title += f"; Fast R-CNN's proposals: {source}"
    cells = [[x.name, *(cell(row[k]) for k in header)] for x, row in zip(models, rows, strict=True)]
    return Table(title, ["method", *header], cells)


def class_table(models: Sequence[ScoredModel], class_names: Sequence[str]) -> Table:
    """Tabulate AP50, a row for each class and a column for each model."""
    firsts = [model.seeds[0] for model in models]
    has_counts, rows = any(scores.evidence for scores in firsts), []
    for name in class_names:
        supports = filter(None, (scores.support("AP50", name) for scores in firsts))
        counts = " / ".join(dict.fromkeys(str(support.objects) for support in supports))
        rows.append([name, *[counts] * has_counts, *(x.score("AP50", name) for x in models)])
    header = ["class", *["objects"] * has_counts, *(model.name for model in models)]
    return Table(f"AP50 by class ({ap_unit(*(x.ap_rule for x in firsts))})", header, rows)


def metric_table(scores: Scores, where: str) -> Table:
    """Tabulate one model's scores, a row for each class and a column for each metric.

    Args:
        scores: the model's scores.
        where: the end of the title, such as "on 20 images".
    """
    model, rows = ScoredModel("", [scores]), []
    keys = [key for key in _METRICS if key in scores.model_fields_set]
    for name in *scores.per_class, None:
        objects = cell(getattr(scores.support("AP50", name), "objects", None))
        rows.append([name or "mean", objects, *(model.score(key, name) for key in keys)])
    title = f"AP ({ap_unit(scores.ap_rule)}), {where}; 95% intervals in brackets"
    return Table(title, ["class", "objects", *(_METRICS[key] for key in keys)], rows)


def precision_table(scores: Scores) -> Table:
    """Tabulate precision, recall and F1, a row for each class that has objects, and their means."""
    model, rows = ScoredModel("", [scores]), []
    for name in scores.pr_curves:
        own = scores.per_class[name]
        counts = map(cell, (scores.objects(name), own.found, own.false))
        rates = (model.score(key, name) for key in _RATES)
        rows.append([name, threshold_cell(own.threshold), *counts, *rates])
    if len(rows) > 1:
        rows.append(["mean", "", "", "", "", *map(model.score, _RATES)])
    title = f"Precision, recall and F1 (%, IoU 0.5) from {_THRESHOLDS[scores.thresholds]}"
    return Table(title, ["class", "threshold", "objects", "found", "false", *_RATES], rows)


def outcome_table(results: Results) -> Table:
    """Tabulate what a `train` or `add` made of each class. An empty column is left out.

    A class is shown on the dataset that has most of its objects, and the means on each dataset.
    """
    sets, rows = results.last_steps, []
    previous = {x.dataset: x for x in results.steps if x not in sets}
    shares = results.retention.per_class if results.retention else {}

    def ap_cells(step: StepScores, key: str, name: str | None = None) -> dict[str, str]:
        before, support = previous.get(step.dataset), step.support(key, name)
        was = None  # Of the means, only that of the old classes covers the same ones as before.
        if before and (name or key == "AP50_old" or not results.new_classes):
            was = before.class_ap(name) if name else getattr(before, key)
        return {
            "dataset": step.dataset if len(sets) > 1 else "",
            "objects": cell(support.objects) if support else "",
            "before": "" if was is None else cell(was),
            "AP50": ScoredModel("", [step]).score(key, name),
        }

    for name in results.class_names or ():
        row = {"class": name}
        if step := best_supported(sets, name):
            own = step.per_class[name]
            row |= ap_cells(step, "AP50", name) | {key: cell(getattr(own, key)) for key in _RATES}
            row["threshold"] = threshold_cell(own.threshold)
            if own.forgetting is not None and step.step > 1:  # Until then, "before" is the best.
                row["forgetting"] = cell(own.forgetting)
        if name in shares and shares[name].detections:
            row["retention"] = f"{shares[name].retention:.0f}% of {shares[name].detections}"
        rows += [row] if len(row) > 1 else []
    for step in (x for x in sets if len(x.scored_classes) > 1):
        keys = [key for key in _GROUPS if (support := step.support(key)) and support.objects]
        for key in keys if len(keys) == len(_GROUPS) else ["AP50"]:
            rows.append({"class": _GROUPS[key]} | ap_cells(step, key))

    order = "class", "dataset", "objects", "before", "AP50", "forgetting", "precision", "recall"
    header = [
        key for key in (*order, "threshold", "retention") if any(row.get(key) for row in rows)
    ]
    title = "By class, in %"
    if sets:
        title = f"By class ({ap_unit(sets[0].ap_rule)}); AP50 has its 95% interval in brackets"
    cells = [[row.get(key, "") for key in header] for row in rows]
    return Table(title, header, cells)


def error_table(models: Sequence[ScoredModel]) -> Table:
    """Tabulate the error breakdown, a row for each model's old classes and one for its new."""
    rows = []
    for name, seeds, _ in models:
        for group in seeds[0].errors:
            shares = (
                estimate(x.errors.get(group, {}).get(kind) for x in seeds) for kind in _ERRORS
            )
            rows.append([f"{name}, {group}" if name else group, *map(cell, shares)])
    title = "Per 100 objects: those found and missed, then the false detections by what they lie on"
    return Table(title, ["classes", *_ERRORS.values()], rows)


def retention_table(retention: Retention) -> Table:
    """Tabulate the retention of each earlier class that has any detection, and that of all."""
    shares = [item for item in retention.per_class.items() if item[1].detections]
    rows = [
        [name, *map(cell, (x.detections, x.retention, x.taken_over, x.added))]
        for name, x in [*shares, ("all", retention)]
    ]
    images = f"{retention.pictures} image{'' if retention.pictures == 1 else 's'}"
    title = f"Retention of the previous model's confident detections, in {images} not trained on"
    return Table(title, ["class", "detections", "retention, %", "taken over", "added"], rows)


def retention_notes(retention: Retention) -> list[str]:
    """Return a sentence or two that explain `retention_table`, followed by any warnings."""
    notes = [
        "Retention is kept / (detections + added). A detection is taken over if another class now "
        "has it, and added if it is new in an image with no new object."
    ]
    if retention.mask_iou is not None:
        notes[0] += (
            f" The kept masks have a mean IoU of {retention.mask_iou:.3f} with the previous ones."
        )
    if retention.trial:
        notes.append(
            "The saved model was trained on every image, so this is the retention of a trial model "
            "that was trained without these. Pass --check with others to measure the saved one."
        )
    if retention.unseen:
        notes.append(
            f"Retention is unknown for {', '.join(retention.unseen)}: the previous model detects "
            "none in these images. Pass --check with images that show them."
        )
    return notes
