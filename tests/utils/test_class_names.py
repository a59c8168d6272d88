import pytest

from ilod import InputError
from ilod.utils.class_names import class_key, read_names


@pytest.mark.parametrize(
    "text",
    [
        "0 cat\n1 hot dog",
        "1. cat\n2. hot dog",
        "1: 'hot dog'\n0: 'cat'",
        "0 - cat\n1 - hot dog",
        "1)cat\n7)hot dog",
        "id,name\n0,cat\n1,hot dog",
        '"class_id" ;"Name"\n"0";"cat"\n"1";"hot dog"\n;',
        "0.0,cat\n1.0,hot dog",
        "cat\t0\nhot dog\t1",
        "cat 0\nhot dog 1",
        '"cat",\n"hot dog"',
        "cat, hot dog",
        "'cat', 'hot dog'",
        "# My classes\ncat\nhot dog",
        "# label:color_rgb:parts:actions\ncat:1,2,3::\nhot dog:::",
        "['cat', 'hot dog']",
        "- cat\n- hot dog",
        "names:\n  0: cat\n  1: hot dog",
        '{"1": "hot dog", "0": "cat"}',
        '{"hot dog": 1, "cat": 0}',
        '{"thing_classes": ["cat", "hot dog"]}',
        '{"categories": [{"id": 1, "name": "hot dog"}, {"id": 0, "name": "cat"}]}',
    ],
)
def test_numbers_and_quotes_are_not_part_of_a_name(tmp_path, text):
    (tmp_path / "names.txt").write_text(text)
    assert read_names(tmp_path / "names.txt") == {0: "cat", 1: "hot dog"}


@pytest.mark.parametrize(
    "names",
    [
        ["1 euro", "2 euro"],
        ["5 euro", "10 cent"],
        ["class 0", "class 1"],
        ["0", "1", "10"],
        ["1.5 l", "2.5 l"],
        ["0-9", "10-19"],
        ["1st", "2nd"],
        ["1 euro"],
        ["crane, bird", "crane, machine"],
    ],
)
def test_names_may_hold_numbers_and_commas(tmp_path, names):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert list(read_names(tmp_path / "names.txt").values()) == names


@pytest.mark.parametrize(
    "text", ["", "[[1], 2]", "A\n0,a\n1,b", "item {\n id: 1\n}", "NAMES = ['a', 'b']"]
)
def test_anything_else_is_refused_by_name(tmp_path, text):
    (tmp_path / "names.txt").write_text(text)
    with pytest.raises(InputError, match=r"names\.txt"):
        read_names(tmp_path / "names.txt")


def test_class_key():
    assert class_key(" CAFE\u0301\u00a0") == class_key("café")
    assert class_key("Straße") == class_key("STRASSE")
    assert len({class_key(name) for name in ("café", "cafe", "a b", "a_b", "ab")}) == 5
