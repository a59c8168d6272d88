from pathlib import Path

import pytest

from ilod import InputError
from ilod.commands.class_choice import choose_classes
from ilod.data import Dataset

OLD = ["Dog", "cow", "bus"]


def dataset(*boxed):
    names = ["sheep", "dog", "goat", "cow"]
    boxes = [{"category_id": names.index(name)} for name in boxed]
    return Dataset(names, [{"annotations": boxes}], [], "coco", Path(), None)


def test_a_class_with_a_box_is_taught_and_the_flags_say_otherwise():
    data = dataset("sheep", "dog")
    assert choose_classes(data, "d", OLD) == (["sheep"], ["Dog"], ["goat", "cow"], [])
    chosen = choose_classes(data, "d", OLD, complete=["BUS", "cow"], partial=["dog"])
    assert chosen == (["sheep"], ["Dog", "cow", "bus"], ["goat"], ["Dog"])
    assert choose_classes(dataset(), "d", OLD, complete=["bus"]).known == ["bus"]


@pytest.mark.parametrize(
    ("boxed", "options", "cause"),
    [
        ((), {}, "has no box to learn .* pass --complete"),
        (("sheep",), {"complete": ["goat"]}, "'goat' is no class of the model"),
        (("sheep",), {"partial": ["dog"]}, "no box of 'dog'"),
        (("sheep",), {"partial": ["sheep"], "complete": ["Sheep"]}, "cannot be both"),
        (("sheep", "dog"), {"classes": ["sheep"], "complete": ["dog"]}, "--classes omits"),
    ],
)
def test_contradictions_are_refused(boxed, options, cause):
    with pytest.raises(InputError, match=cause):
        choose_classes(dataset(*boxed), "d", OLD, **options)
