import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from ilod.cli.arguments import parse

ROOT = Path(__file__).resolve().parents[2]


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "{scenes}"]])
def test_light_commands_do_not_load_pytorch(scenes, arguments):
    arguments = [argument.format(scenes=scenes) for argument in arguments]
    done = python(
        f"import sys; sys.modules['torch'] = None\n"
        f"from ilod.cli.main import main; main({arguments})"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "program",
    [
        "from ilod.cli.main import main; main(['demo'])",
        "from ilod.cli.main import main; main(['train', 'data', '--out', 'out'])",
        "from ilod.cli.train_net import main; main([])",
    ],
)
def test_a_missing_detectron2_says_what_to_install(program):
    done = python(f"import sys; sys.modules['detectron2'] = None\n{program}")
    assert done.returncode == 1
    assert "conda install -c conda-forge detectron2" in done.stderr
    assert "Traceback" not in done.stderr


def test_inspect_gives_the_papers_figures(ilod_command, unpacked):
    summary = json.loads(
        ilod_command("inspect", unpacked("voc2007-labels"), "--new", "person", "--json").out
    )
    expected = {
        "images": 2008,
        "missing_objects": 3641,
        "missing_percent": 40.87,
        "old_categories": 19,
    }
    assert expected.items() <= summary.items()


def test_inspect_reads_or_refuses_every_irregular_dataset(ilod_command, unpacked, subtests):
    root = unpacked("messy")
    for name, case in json.loads((root / "expected.json").read_text()).items():
        split = ["--split", case["split"]] if case.get("split") else []
        with subtests.test(name):
            if "refuse" in case:
                with pytest.raises(SystemExit) as stop:
                    ilod_command("inspect", root / case["path"], *split)
                assert case["refuse_file"] in stop.value.code
            else:
                boxes = sum(map(len, case["boxes"].values()))
                assert (
                    f"; {boxes} boxes" in ilod_command("inspect", root / case["path"], *split).out
                )


def test_eval_matches_classes_by_name(ilod_command, stock_model, scenes):
    results = json.loads(ilod_command("eval", *stock_model, scenes, "--json").out)
    assert [x["AP50"] is None for x in results["per_class"].values()] == [False, False, True]
    assert (results["images"], results["unknown_classes"]) == (6, ["cross", "star", "triangle"])
    assert "n/a" not in ilod_command("eval", *stock_model, scenes, "--rename", "star=moon").out
    with pytest.raises(SystemExit, match="no box of a class that the model knows"):
        ilod_command("eval", *stock_model, scenes, "--rename", "circle=a,square=b")


def test_export_spares_the_models_own_files(ilod_command, stock_model, tmp_path):
    options = "--format", "torchscript", "--out"
    with pytest.raises(SystemExit, match="model's own files"):
        ilod_command("export", *stock_model, *options, stock_model[2])
    ilod_command("export", *stock_model, *options, tmp_path / "model.pt")
    assert b"SQUARE" in (tmp_path / "model.pt").read_bytes()


def test_demo_and_report(ilod_command, tmp_path, monkeypatch):
    monkeypatch.setattr("ilod.commands.demo.run.SCENES", {"trainval": 12, "test": 8})
    printed, _ = ilod_command("demo", "--out", tmp_path, "MODEL.WEIGHTS", "", "SOLVER.MAX_ITER", 1)
    assert all(
        f"step 1 {method}" in printed for method in ("finetune", "faster_ilod", "completion")
    )
    assert Image.open(tmp_path / "forgetting.png").width > 1200
    ilod_command("report", tmp_path, "--out", tmp_path / "table.md")
    assert "| completion" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--min-retention", "0.9", 90),
        ("--min-retention", "90", 90),
        ("--min-retention", "1%", 1),
        ("--classes", 'a b, "c,d"', ["a b", "c,d"]),
        ("--rename", "a=b,c=d", [("a", "b"), ("c", "d")]),
        ("--rename", "a,b=c", [("a,b", "c")]),
        ("--rename", "=1+1=sum", [("=1+1", "sum")]),
    ],
)
def test_arguments(option, text, expected):
    arguments = parse(["add", "model", "data", "SEED", "1", "--out", "out", f"{option}={text}"])
    assert vars(arguments)[option[2:].replace("-", "_")] == expected
    assert arguments.settings == ["SEED", "1"]
