from pathlib import Path

from box_rows import rows
from ilod.commands.first_look import FirstLook
from ilod.commands.training_data import TrainingData
from ilod.evaluation.detections import Detections, GroundTruth


def look(old, new, objects, detections, known=(), partial=(), replayed=()):
    prepared = TrainingData([*old, *new], new, known, [], partial, [], [], [], Path())
    prepared.replayed = replayed
    return FirstLook(prepared, [], rows(Detections, *detections), rows(GroundTruth, *objects))


def test_names_that_may_mean_something_else_are_questioned():
    objects = [(category, 20 * (3 * category + i), 0) for category in range(4) for i in range(3)]
    detections = [(1, 20 * i, 0.9) for i in range(3, 9)]
    found = look(["mouse", "car"], ["automobile", "kite"], objects, detections, ["mouse", "car"])
    first, second = found.warnings(is_checked=False)
    assert "finds only 0 of the 3" in first
    assert "--rename 'mouse=my mouse'" in first
    assert "--rename automobile=car" in second


def test_a_look_alike_is_the_first_warning_unless_something_shows_the_old_class():
    sheep = [(2, 20 * i, 0) for i in range(10)]
    cows = [(0, 20 * i, 0.9) for i in range(6)]
    found = look(["cow", "bus"], ["sheep"], sheep, cows)
    assert found.look_alikes() == {"cow": ["sheep"]}
    first, _ = found.warnings(is_checked=False)
    assert first.startswith("The previous model takes sheep for cow")
    assert "--replay" in first

    real_cows = [(0, 20 * i, 0.9) for i in range(10, 13)]
    for other, is_checked in [
        (found, True),
        (look(["cow", "bus"], ["sheep"], sheep, cows, replayed=[{}]), False),
        (look(["cow", "bus"], ["sheep"], sheep, cows + real_cows), False),
        (look(["cow", "bus"], ["sheep"], sheep, cows[:1]), False),
    ]:
        assert not any("--replay" in text for text in other.warnings(is_checked))


def test_a_known_class_with_many_unlabelled_objects_may_be_partial():
    arguments = ["cow"], [], [(0, 0, 0)], [(0, 20 * i, 0.9) for i in range(7)], ["cow"]
    (warning,) = look(*arguments).warnings(is_checked=False)
    assert "finds 6 more" in warning
    assert "--partial cow" in warning
    assert not list(look(*arguments, partial=["cow"]).warnings(is_checked=False))
