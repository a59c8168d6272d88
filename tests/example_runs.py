"""Results files with chosen scores, and the reports that are made from them."""

import json
from html.parser import HTMLParser

from ilod.experiment.results import Results, Retention, StepScores, add_forgetting
from ilod.report.page import write_report
from ilod.report.series import group_runs, read_runs

NAMES = ["=1+1", "<b>", "$a$", "a/b", "猫", '[x]*_|\\^~"é%&#{']
TWO_STEPS = [{"a": 80, "b": 60}, {"a": 70, "b": 65, "c": 30}]


def make_run(folder, steps=TWO_STEPS, method="mma", seed=0, datasets=("val",), **extra):
    """`steps` holds each step's AP50 by class."""
    rows = []
    for index, scores in enumerate(steps):
        known = [value for value in scores.values() if value is not None]
        row = {
            "step": index,
            "new_classes": list(scores)[len(steps[index - 1]) if index else 0 :],
            "folder": f"step{index}",
            "AP50": sum(known) / len(known) if known else None,
            "per_class": {name: {"AP50": value} for name, value in scores.items()},
        }
        rows += [row | {"dataset": dataset} for dataset in datasets]
    folder.mkdir(parents=True, exist_ok=True)
    results = {"format_version": 1, "method": method, "seed": seed, "steps": rows}
    (folder / "results.json").write_text(json.dumps(results | extra))
    return folder


def series_in(folder):
    return group_runs(read_runs([folder]))


def report(folder, name):
    write_report([folder], folder / name)
    return (folder / name).read_text(encoding="utf-8-sig")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(report(folder, "report.html"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [" ".join(data.split())] if data.strip() else []


def step_scores(step, ap, objects=30, images_hash="same", **fields):
    """One step of a `train` or `add`, given its AP50 by class."""
    counts = objects if isinstance(objects, dict) else dict.fromkeys(ap, objects)
    supports = {
        name: {"objects": n * (ap[name] is not None), "images": n, "intervals": {"AP50": [0, 99]}}
        for name, n in counts.items()
    }
    content = {"step": step, "new_classes": [], "dataset": "validation", "images_hash": images_hash}
    content["evidence"] = {"all": next(iter(supports.values())), "per_class": supports}
    per_class = {name: {"AP50": value} for name, value in ap.items()}
    return StepScores(AP50=50.0, per_class=per_class, **content | fields)


def added(before, after, kept=None, **fields):
    """The results of an `add`. `kept` has each earlier class's retention and detections."""
    steps = [step_scores(0, before), step_scores(1, after, **fields)]
    add_forgetting(steps)
    new = [name for name in after if name not in before]
    results = Results(method="m", seed=0, class_names=list(after), new_classes=new, steps=steps)
    shares = {name: {"retention": x, "detections": n} for name, (x, n) in (kept or {}).items()}
    if shares:
        results.retention = Retention(pictures=9, per_class=shares, **next(iter(shares.values())))
    return results
