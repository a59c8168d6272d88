import json
import statistics

import pytest

import tiny
from benchmarks.accuracy import main


def test_methods_protocols_and_seeds_share_bases_and_fill_the_table(tmp_path, scenes):
    files = []
    for name, increments in ("3+2", [3, 2]), ("3+1x2", [3, 1, 1]):
        values = {"ILOD.PROTOCOL.INCREMENTS": increments, "SOLVER.MAX_ITER": 1}
        files.append(tmp_path / f"{name}.yaml")
        (tmp_path / tiny.protocol_file(tmp_path, scenes, values)).rename(files[-1])
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- accuracy: voc -->\nstale\n<!-- end -->\nAfter\n")
    arguments = ["--configs", *files, "--methods", "mma", "joint", "--seeds", 0, 1]
    main(list(map(str, [*arguments, "--out", tmp_path, "--page", page])))

    assert len(list(tmp_path.glob("voc/bases/*"))) == 2
    assert len(list(tmp_path.glob("voc/3+1x2/*/joint/step[12]"))) == 2
    rows = json.loads((tmp_path / "voc/accuracy.json").read_text())
    seeds = [
        json.loads(x.read_text())["steps"][-1]["AP50"]
        for x in tmp_path.glob("voc/3+2/*/mma/results.json")
    ]
    assert rows[0]["AP50"]["mean"] == pytest.approx(statistics.mean(seeds))
    assert rows[0]["AP50"]["spread"] == pytest.approx(statistics.stdev(seeds))
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("Before", "After", 10)
    assert lines[4].startswith("| 3+2 | `mma` |")
