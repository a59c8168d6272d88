import json
import os

import pytest
from pydantic_core import from_json

from ilod.utils.files import listing, printable_json, write_json


def test_a_latin_1_name_round_trips_and_can_be_shown(tmp_path):
    names = [os.fsdecode(b"caf\xe9.jpg"), r"a\udce9", "💀"]
    write_json(path := tmp_path / "a.json", names)
    assert json.loads(path.read_text("utf-8")) == names
    for content in path.read_bytes(), json.dumps(names).encode():
        assert from_json(printable_json(content)) == ["caf?.jpg", *names[1:]]


@pytest.mark.parametrize("items", [[], [1], [{"a": [1, 2]}, "猫"]])
def test_a_listing_is_what_write_json_writes(tmp_path, items):
    pieces = []
    with listing(pieces.append) as add:
        for item in items:
            add(item)
    write_json(tmp_path / "a.json", items)
    assert "".join(pieces) == (tmp_path / "a.json").read_text("utf-8")
