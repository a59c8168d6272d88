import pytest

from ilod import InputError
from ilod.editing.classes import ClassEdit

NAMES = ["ant", "Bee", "cat", "dog", "elk"]


def test_edits_apply_at_once_and_keep_the_order():
    edit = ClassEdit.of(NAMES, ["ANT"], {"ant": ["elk", "bee"]}, {"cat": "dog", "dog": "cat"})
    assert (edit.after, edit.new_indices) == (["ant", "dog", "cat"], [None, 0, 1, 2, 0])
    steps = edit.steps([{"new_classes": NAMES[:3]}, {"new_classes": NAMES[3:], "edits": [1]}])
    assert [step["new_classes"] for step in steps] == [["ant", "dog"], ["cat"]]
    assert steps[1]["edits"] == [
        1,
        {
            "removed": ["ant"],
            "merged": {"ant": ["Bee", "elk"]},
            "renamed": {"cat": "dog", "dog": "cat"},
        },
    ]
    thresholds = {"ant": 0.9, "Bee": 0.25, "cat": 0.1, "elk": 0.75}
    assert edit.thresholds(thresholds) == {"ant": 0.5, "dog": 0.1}


@pytest.mark.parametrize(
    ("remove", "merge", "rename", "cause"),
    [
        (["owl"], {}, {}, "--remove: the model has no class 'owl'"),
        (NAMES, {}, {}, "at least one class"),
        (["cat"], {}, {"Cat": "x"}, "'Cat' is named twice"),
        ([], {"x": ["cat"]}, {}, "name every class"),
        ([], {"elk": ["cat", "dog"]}, {}, "Two classes would be called 'elk'"),
        ([], {}, {"ant": "bee"}, "list both in --merge"),
        ([], {}, {"ant": " "}, "is empty"),
    ],
)
def test_refusals(remove, merge, rename, cause):
    with pytest.raises(InputError, match=cause):
        ClassEdit.of(NAMES, remove, merge, rename)
