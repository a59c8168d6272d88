from pathlib import Path

import pytest

from example_runs import added
from ilod.experiment.results import Results
from ilod.report.verdict import verdict

BEFORE = {"cat": 80, "dog": 70}
UNLABELLED = {"cat": None, "dog": None}
CONFUSED = {
    "classes": ["cat", "dog", "fox"],
    "counts": [[30, 0, 0, 0], [0, 30, 0, 0], [1, 12, 9, 8], [0] * 4],
}


@pytest.mark.parametrize(
    ("results", "heading", "text", "advice"),
    [
        (added(BEFORE, BEFORE | {"fox": 75}), "Learnt", "fox has AP50 75", "predict 'my model'"),
        (
            added(BEFORE, {"cat": 82, "dog": 58, "fox": 75}),
            *(
                "Worse",
                "dog has AP50 58, which is 12 below its best.",
                "--replay and some images of dog",
            ),
        ),
        (
            added(UNLABELLED, UNLABELLED | {"fox": 75}, {"cat": (99, 50), "dog": (86, 58)}),
            *("Worse", "dog has a retention of 86%", "--replay and some images of dog"),
        ),
        (
            added(UNLABELLED, UNLABELLED | {"fox": 75}, {"cat": (99, 50), "dog": (0, 2)}),
            *("Unproven", "whether dog got worse", "--check and a folder of images of dog,"),
        ),
        (
            added(BEFORE, BEFORE | {"fox": 100}, objects={"cat": 30, "dog": 30, "fox": 2}),
            *("Unproven", "Too few validation objects to judge fox", "--val"),
        ),
        (added(BEFORE, BEFORE | {"fox": 40}), "Worse", "Nothing, among", "more images of fox"),
        (added(BEFORE, {"cat": 70, "dog": 70, "fox": 9}), "Worse", "cat", "more images of fox"),
        (
            added(BEFORE, BEFORE | {"fox": 40}, confusion=CONFUSED),
            *("Next", "12 of 30 fox objects are taken for dog", "--merge dog,fox=dog"),
        ),
        (
            added(BEFORE, BEFORE | {name: 60 + i for i, name in enumerate("abcde")}),
            *("Learnt", "5 classes, with a mean AP50 of 62. Best: e has AP50 64. Worst: a", "Try"),
        ),
    ],
)
def test_what_is_said_and_advised(results, heading, text, advice):
    lines = verdict(results, "my model")
    assert list(lines) == ["Learnt", "Worse", "Unproven", "Next"]
    assert text in lines[heading]
    assert advice in lines["Next"]


def test_a_failed_level_comes_first_and_is_never_shipped():
    results = added(BEFORE, BEFORE | {"fox": 75}, {"cat": (95, 50), "dog": (99, 50)})
    for level, advice in ("min_ap", "more images of fox"), ("min_retention", "images of cat"):
        results.shortfalls = {level: "Not reached."}
        lines = verdict(results)
        assert next(iter(lines.items())) == ("Failed", "Not reached.")
        assert advice in lines["Next"]


def test_false_alarms_count_though_no_class_got_worse():
    results = added(BEFORE, BEFORE | {"fox": 75}, {"cat": (100, 50)})
    results.retention.retention, results.retention.added = 50.0, 50
    lines = verdict(results)
    assert lines["Worse"].endswith("50% of 50 detections, mostly as 50 were added.")
    assert lines["Next"].startswith("Put images without any fox")


def test_a_look_alike_that_nothing_shows_comes_before_anything_else():
    results = added(UNLABELLED, UNLABELLED | {"fox": 75}, {"cat": (99, 50), "dog": (0, 2)})
    results.look_alikes, results.shortfalls = {"cat": ["fox"], "dog": ["fox"]}, {"min_ap": "No."}
    heading, text = next(iter(verdict(results).items()))
    assert heading == "At risk"
    assert "takes fox for dog, and" in text
    assert "--replay" in text
    results.replayed = 20
    assert "At risk" not in verdict(results)


def test_a_class_with_no_box_is_judged_by_its_false_detections():
    results = added(UNLABELLED, UNLABELLED, {"cat": (99, 50)})
    results.new_classes, results.known_classes = [], ["dog"]
    results.retention.refuted = {"dog": [27, 1]}
    assert verdict(results)["Learnt"] == "The false detections of dog went from 27 to 1."


def test_version_1_results_have_a_verdict():
    results = Results.load(Path(__file__).parents[1] / "stored/version1/results.json")
    assert verdict(results)["Learnt"].startswith("square has AP50")
