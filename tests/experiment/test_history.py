import shutil
from pathlib import Path

import pytest

from example_runs import step_scores
from ilod.experiment.history import earlier_bests, inherit
from ilod.experiment.results import Results, add_forgetting

VERSION_2 = Path(__file__).parents[1] / "stored/version2"


def forgetting_after(first, *adds):
    """Each `add` is its images, and the class's AP50 on them before and after."""
    history = [step_scores(0, {"a": first[1]}, images_hash=first[0])]
    for step, (images, *scores) in enumerate(adds):
        pair = [step_scores(step + i, {"a": x}, images_hash=images) for i, x in enumerate(scores)]
        add_forgetting(pair, earlier_bests(history, pair[0]))
        history += pair
    return history[-1].forgetting


@pytest.mark.parametrize(
    ("adds", "expected"),
    [
        ([("x", 90, 80), ("x", 80, 83)], 7),  # Not -3.
        ([("x", 90, 95), ("x", 95, 85), ("x", 85, 84)], 11),
        ([("y", 60, 50), ("z", 30, 27)], 13),  # Harder images are not forgetting.
        ([("y", None, None), ("x", 78, 75)], 15),  # The second step shows what the first did.
        ([("y", 60, 50), ("z", None, None), ("w", 70, 70)], 10),
        ([("y", 60, 64), ("z", None, None), ("w", 70, 69)], 1),
        ([("x", 90, 80), ("y", None, None)], None),
    ],
)
def test_forgetting_is_from_the_best_and_compares_like_with_like(adds, expected):
    assert forgetting_after(("x", 90), *adds) == expected


def test_stored_results_are_handed_on_under_the_models_own_steps_and_base():
    stored, (lineage, history) = Results.load(VERSION_2 / "results.json"), inherit(VERSION_2)
    assert ([x.step for x in stored.steps], [x.step for x in history]) == ([0, 1], [1, 2])
    assert [x.new_classes for x in history] == [["square"], ["star"]]
    assert [x.per_class for x in history] == [x.per_class for x in stored.steps]
    base = [history[-1].class_ap(name) for name in ("circle", "cross")]
    assert history[-1].AP50_old == pytest.approx(sum(base) / 2)
    assert len(lineage) == 1


def test_damaged_results_cost_only_the_history(tmp_path):
    folder = shutil.copytree(VERSION_2, tmp_path / "model")
    (folder / "results.json").write_text("{")
    assert inherit(folder) == (inherit(VERSION_2)[0], [])
