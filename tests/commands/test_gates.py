import pytest

import ilod
from example_runs import added
from ilod.commands.gates import shortfalls


@pytest.mark.parametrize(
    ("new", "objects", "cause"),
    [
        ({"b": 60, "c": 70}, [30, 30], None),
        ({"b": 55, "c": 90}, [30, 30], "55.0 for 'b'"),
        ({"b": 55, "c": 90}, [3, 30], None),  # Too few to fail by itself,
        ({"b": 10, "c": 90}, [3, 30], "50.0 on average"),  # but it counts in the mean.
        ({"b": 100, "c": 100}, [3, 4], "too few to tell"),
        ({"b": None, "c": 90}, [0, 30], "no validation image shows 'b'"),
    ],
)
def test_min_ap_is_for_the_added_classes(new, objects, cause):
    counts = dict(zip("abc", [30, *objects], strict=True))
    failed = shortfalls(added({"a": 5}, {"a": 5} | new, objects=counts), 60, None)
    assert cause in failed["min_ap"] if cause else failed == {}


def test_a_share_is_not_taken_for_a_percentage(tmp_path):
    with pytest.raises(ilod.InputError, match=r"min_ap is 0\.6"):
        ilod.add("model", "data", tmp_path, min_ap=0.6)
