import json

import tiny
from ilod.commands.paper.published import EXPERIMENTS
from ilod.commands.paper.reproduce import compare
from ilod.config.loading import SHIPPED, load_config
from ilod.experiment.plan import plan


def test_gains_are_means_over_the_steps_that_add_classes():
    scores = {"original_ilod": [50, 40, 30], "ilod": [70, 42, 34], "faster_ilod": [70, 45, 41]}
    steps = {k: [{"step": i, "AP50": x} for i, x in enumerate(ap)] for k, ap in scores.items()}
    rows = compare(EXPERIMENTS["figure5"][0], steps)["rows"]
    assert [(x["ours"], x["published"]) for x in rows[-3:]] == [(8, 3.44), (5, 2.12), (3, 1.32)]


def test_every_experiment_has_its_config():
    for experiments in EXPERIMENTS.values():
        assert all((SHIPPED / f"paper/{one.config}.yaml").is_file() for one in experiments)


def test_table_3():
    for name, iterations in {"aeroplane": 10000, "person": 40000, "tvmonitor": 10000}.items():
        base, step = plan(load_config(SHIPPED / f"paper/19+1_{name}.yaml"))
        assert base.class_names == sorted(base.class_names)
        assert (step.class_names[19:], step.cfg.SOLVER.MAX_ITER) == ([name], iterations)


def test_the_command(ilod_command, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS, "table1", EXPERIMENTS["table1"][1:2])
    values = tiny.SETTINGS | {"SOLVER.MAX_ITER": 1, "ILOD.PROPOSALS.COUNT": 20}
    values |= {"ILOD.PROTOCOL.DATASET": scenes, "ILOD.PROTOCOL.INCREMENTS": [3, 2]}
    values |= {"ILOD.PROPOSALS.CACHE_DIR": tmp_path / "cache"}
    pairs = (x for pair in values.items() for x in pair)
    mine = tmp_path / "table1.html", tmp_path / "table1.json"
    for path in mine:
        path.write_text("mine")
    text = ilod_command("paper", "table1", "--out", tmp_path, *pairs).out
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert "table1-2.html" in text
    [table] = json.loads((tmp_path / "table1-2.json").read_text())
    run = json.loads((tmp_path / "15+5/seed0/faster_ilod/results.json").read_text())
    row = {"figure": "faster_ilod: AP50", "ours": run["steps"][1]["AP50"], "published": 67.9}
    assert row in table["rows"]
    assert all(x in " ".join(text.split()) for x in ("15+5.yaml", "11-point", "gradient", "3.63"))
    folders = {path.name for path in (tmp_path / "15+5/seed0").iterdir()}
    assert folders == {"base", "base_fast_rcnn", "original_ilod", "ilod", "faster_ilod", "joint"}
