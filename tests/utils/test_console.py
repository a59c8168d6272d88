import re

import pytest

from ilod.utils.console import Meter, console, track


@pytest.fixture(autouse=True)
def audible(monkeypatch):
    monkeypatch.setattr(console, "quiet", False)


def test_a_log_gets_an_occasional_line_and_a_last_one(monkeypatch, capsys):
    monkeypatch.setattr(Meter, "SECONDS_BETWEEN_LINES", -1)
    meter = Meter("Step [1]", total=10, done=4)
    meter.update(5, ", loss 2")
    meter.update(10, ", loss 1")
    lines = r"Step \[1\]: 5/10, \S+ left, loss 2\nStep \[1\]: done in 0:00:\d\d, loss 1\n"
    assert re.fullmatch(lines, capsys.readouterr().err)


@pytest.mark.parametrize(("brief", "lines"), [(False, 1), (True, 0)])
def test_track_yields_everything_and_keeps_the_length(capsys, brief, lines):
    tracked = track(range(2001), "Work", brief)
    assert (len(tracked), list(tracked)) == (2001, list(range(2001)))
    assert capsys.readouterr().err.count("Work: done in") == lines
