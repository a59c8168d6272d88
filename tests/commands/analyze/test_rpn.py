import json

import pytest
from PIL import Image


def test_the_command(ilod_command, scenes, stock_model, tmp_path):
    command = "analyze", scenes, "--before", *stock_model, "--out", tmp_path, "--limit", 3
    text = ilod_command(*command, "--new", "star").out
    results = json.loads((tmp_path / "analysis.json").read_text())
    assert (results["old"], results["images"]) == (["Circle", "SQUARE", "moon"], 3)
    assert 0 <= results["recall"]["before"]["old"]["IoU 0.5"] <= 100
    assert f"{results['false_negative_percent']:.3f}" in text and "old classes, before" in text
    assert Image.open(tmp_path / "anchors.png").width > 1200
    for options, message in [
        ((), "Name the step's classes"),
        (("--new", "cow"), "--new: the data has no class 'cow'"),
        (("--new", "star", "--picture", "x.jpg"), "image named x.jpg"),
    ]:
        with pytest.raises(SystemExit, match=message):
            ilod_command(*command, *options)


def test_a_users_files_are_kept(ilod_command, scenes, stock_model, tmp_path):
    mine = tmp_path / "anchors.png", tmp_path / "analysis.json"
    for path in mine:
        path.write_text("mine")
    options = "--new", "star", "--limit", 1, "--out", tmp_path
    for _ in range(2):
        ilod_command("analyze", scenes, "--config", stock_model[2], *options)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert {path.name for path in tmp_path.glob("an*-*")} == {"anchors-2.png", "analysis-2.json"}
