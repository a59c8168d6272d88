import pytest

from ilod import InputError
from ilod.data.protocol import Protocol


def test_steps_and_names():
    protocol = Protocol("abcdefg", [2, 1, 1, 3])
    assert protocol.name == "2+1x2+3"
    assert ["".join(step.new_classes) for step in protocol] == ["ab", "c", "d", "efg"]
    assert protocol[-1].old_classes == tuple("abcd")


@pytest.mark.parametrize(
    ("classes", "increments"), [("ab", [1]), ("ab", [2, 0]), ("aA", [1, 1]), ("ab", ["1+1"])]
)
def test_impossible_protocols_are_refused(classes, increments):
    with pytest.raises(InputError):
        Protocol(classes, increments)
