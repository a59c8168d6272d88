from example_runs import step_scores
from ilod.commands.scoring import pick_thresholds


def test_a_threshold_is_from_the_set_with_most_objects_unless_those_are_too_few():
    sets = []
    for best, counts in (0.2, [50, 20, 3, 3]), (0.7, [20, 50, 2, 2]):
        objects = dict(zip("abcd", counts, strict=True))
        sets.append(step_scores(1, dict.fromkeys("abcd", 50) | {"e": None}, objects | {"e": 0}))
        for name in objects:
            sets[-1].per_class[name].best_threshold = best
    earlier = {"a": 0.9, "c": 0.9, "e": 0.9}
    assert pick_thresholds(sets, earlier) == {"a": 0.2, "b": 0.7, "c": 0.9, "d": 0.2, "e": 0.9}
