import json
from pathlib import Path

from ilod.checkpoint.version import FORMAT_VERSION
from ilod.experiment.results import Results, Scores, add_forgetting

VERSION_1 = Path(__file__).parents[1] / "stored/version1/results.json"


def test_a_version_1_file_loses_and_gains_nothing():
    assert Results.load(VERSION_1).as_dict() == json.loads(VERSION_1.read_text())


def test_saved_results_have_a_version_and_no_unset_field(tmp_path):
    saved = Results(method="mma", seed=0, steps=[]).save(file := tmp_path / "results.json")
    expected = {"format_version": FORMAT_VERSION, "method": "mma", "seed": 0, "steps": []}
    assert json.loads(file.read_text()) == expected
    assert saved == expected | {"file": str(file)}


def test_forgetting_is_the_fall_from_the_best_so_far():
    history = [{"a": 60, "z": None}, {"a": 70, "b": 50, "z": None}, {"a": 40, "b": 40, "c": 9}]
    steps = [Scores(AP50=None, per_class={k: {"AP50": x[k]} for k in x}) for x in history]
    add_forgetting(steps)
    assert [step.forgetting for step in steps] == [None, -10, 20]


def test_only_the_means_over_too_few_objects_are_withheld():
    many, few = ({"objects": n, "images": 5, "intervals": {"AP50": [1, 99]}} for n in (30, 9))
    evidence = {"all": many, "old": few, "new": many, "per_class": {}}
    means = dict.fromkeys(["AP50", "AP50_old", "AP50_new", "forgetting"], 50)
    scores = Scores(**means, per_class={}, evidence=evidence)
    shown = scores.without_unsupported_means()
    assert [getattr(shown, key) for key in means] == [50, None, 50, None]
    assert shown.evidence.old.intervals == {}
    assert scores.AP50_old == 50
