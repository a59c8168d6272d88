"""Whole protocols, through the command line of train_net.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detectron2.data.datasets import register_coco_instances

import tiny
from ilod.checkpoint.model_folder import ModelFolder
from ilod.cli.train_net import main
from ilod.engine.trainer import IncrementalTrainer

ROOT = Path(__file__).resolve().parents[2]
QUICK = {"SOLVER.MAX_ITER": 2, "ILOD.PROTOCOL.INCREMENTS": [3, 2]}


@pytest.fixture
def run(tmp_path, scenes):
    def run(*arguments, values=QUICK):
        main(["--config-file", tiny.protocol_file(tmp_path, scenes, values), *map(str, arguments)])

    return run


def results(folder):
    return json.loads((folder / "results.json").read_text())


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.pth")}


def test_each_student_becomes_the_next_teacher(run, tmp_path, capsys):
    run("ILOD.INCREMENT.BASE_LR", 0, "ILOD.INCREMENT.MAX_ITER", 3, values={})
    out = tmp_path / "out/seed0/faster_ilod"
    folders = [ModelFolder(out / f"step{k}") for k in range(3)]
    assert [len(folder.class_names) for folder in folders] == [3, 4, 5]
    assert [step["iterations"] for step in folders[2].steps] == [4, 3, 3]
    assert [step["new_classes"] for step in folders[2].steps][1:] == [["star"], ["triangle"]]
    assert "WEIGHTS: step1/model_final.pth" in (folders[2].path / "training.yaml").read_text()
    steps = results(out)["steps"]
    assert [list(row["per_class"]) for row in steps] == [x.class_names for x in folders]
    assert [row["forgetting"] is None for row in steps] == [True, False, False]
    assert "triangle" in capsys.readouterr().out


def test_methods_share_the_base_and_seeds_share_nothing(run, tmp_path):
    run()
    first = stamps(tmp_path)
    run()
    assert stamps(tmp_path) == first
    for pairs in ["ILOD.METHOD", "finetune"], ["ILOD.METHOD", "joint"], ["SEED", 1]:
        run(*pairs)
    assert first.items() <= stamps(tmp_path).items()
    models = {str(path.parent.relative_to(tmp_path / "out")): path for path in stamps(tmp_path)}
    assert sorted(models) == [
        "seed0/base/step0", "seed0/faster_ilod/step1", "seed0/finetune/step1", "seed0/joint/step1",
        "seed1/base/step0", "seed1/faster_ilod/step1",
    ]  # fmt: skip
    assert len({path.read_bytes() for path in models.values()}) == 6
    assert results(tmp_path / "out/seed0/finetune")["method"] == "finetune"
    joint = ModelFolder(tmp_path / "out/seed0/joint/step1")
    assert [len(step["new_classes"]) for step in joint.steps] == [5]


@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        (["ILOD.METHOD", "ilod"], "ILOD.METHOD was faster_ilod, and is now ilod"),
        (["--eval-only", "ILOD.METHOD", "ilod"], "ILOD.METHOD was faster_ilod"),
        (["--resume", "SEED", 1], "SEED was 0, and is now 1"),
        (["ILOD.DISTILL.RPN_WEIGHT", 2], "RPN_WEIGHT was 1.0, and is now 2.0"),
        (["ILOD.PROTOCOL.CLASSES", "star,cross,circle,square,triangle"], "the class order was"),
        (["ILOD.PROTOCOL.TRAIN_SPLIT", "test"], "the data was"),
    ],
)
def test_another_training_never_takes_over_a_folder(run, tmp_path, capsys, arguments, difference):
    run("OUTPUT_DIR", tmp_path / "one")
    before = stamps(tmp_path), results(tmp_path / "one")
    capsys.readouterr()
    with pytest.raises(SystemExit, match=difference):
        run(*arguments, "OUTPUT_DIR", tmp_path / "one")
    assert (stamps(tmp_path), results(tmp_path / "one")) == before
    assert capsys.readouterr().out == ""


def test_other_test_settings_evaluate_again_without_training(run, tmp_path):
    run()
    before, stored = stamps(tmp_path), tmp_path / "out/seed0/faster_ilod/step1/evaluation.json"
    run("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.01)
    assert stamps(tmp_path) == before
    assert json.loads(stored.read_text())["inputs"]["MODEL.ROI_HEADS.SCORE_THRESH_TEST"] == 0.01


def test_an_interrupted_protocol_goes_on_only_with_resume(run, tmp_path, monkeypatch):
    values = QUICK | {"SOLVER.MAX_ITER": 4, "SOLVER.CHECKPOINT_PERIOD": 2}
    run("OUTPUT_DIR", tmp_path / "whole", values=values)

    def interrupt(trainer):
        if trainer.iter == 3 and trainer.model.teacher:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(IncrementalTrainer, "before_step", interrupt)
        run(values=values)
    with pytest.raises(SystemExit, match="--resume"):
        run(values=values)
    run("--resume", values=values)
    ends = tmp_path / "whole/step1", tmp_path / "out/seed0/faster_ilod/step1"
    assert tiny.same_state(*(torch.load(end / "model_final.pth")["model"] for end in ends))
    assert [path.name for path in ends[1].glob("*.pth")] == ["model_final.pth"]


def test_steps_run_one_at_a_time(run, tmp_path):
    with pytest.raises(SystemExit, match="Train step 0 first"):
        run("ILOD.STEP", 1)
    with pytest.raises(SystemExit, match="no finished model"):
        run("--eval-only")
    run("ILOD.STEP", 0)
    assert len(stamps(tmp_path)) == 1
    run("ILOD.STEP", 1, "SOLVER.MAX_ITER", 3)
    out = tmp_path / "out/seed0/faster_ilod"
    assert [step["iterations"] for step in ModelFolder(out / "step1").steps] == [2, 3]
    trained = results(out)
    run("--eval-only")
    assert results(out) == trained


def test_a_stock_checkpoint_stands_for_the_base(run, tmp_path):
    weights = tiny.checkpoint(tmp_path, tiny.config())
    run("--eval-only", "MODEL.WEIGHTS", weights)
    assert stamps(tmp_path / "out") == {}
    run("MODEL.WEIGHTS", weights)
    out = tmp_path / "out/seed0/faster_ilod"
    assert tiny.same_state(
        *(torch.load(x)["model"] for x in (weights, out / "step0/model_final.pth"))
    )
    assert [step["method"] for step in ModelFolder(out / "step1").steps] == ["given", "faster_ilod"]
    with pytest.raises(SystemExit, match="taken by another training"):
        run()
    with pytest.raises(SystemExit, match="has 3 classes, but the config's models have 4 or 5"):
        run("MODEL.WEIGHTS", weights, "ILOD.PROTOCOL.INCREMENTS", "[4, 1]")


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        (["ILOD.PROTOCOL.INCREMENTS", "[3, 3]"], "add up to 6, but there are 5"),
        (["ILOD.PROTOCOL.CLASSES", "circle,cross,square,star,moon"], "no box to learn 'moon'"),
        (["ILOD.PROTOCOL.DATASET", "nowhere"], "DETECTRON2_DATASETS"),
        (["ILOD.PROTOCOL.TEST_SPLIT", "val"], "val"),
        (["ILOD.STEP", 2], "has steps 0 to 1"),
        (["ILOD.METHODS", "ilod"], "Did you mean ILOD.METHOD"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER is 'many'"),
        (["MODEL.WEIGHTS", "gone.pth"], "gone.pth"),
        (["SEED"], "has no partner"),
    ],
)
def test_mistakes_are_reported_before_any_training(run, tmp_path, pairs, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*pairs)
    assert not (tmp_path / "out").exists()


def test_a_missing_image_is_reported_before_any_training(run, tmp_path, scenes):
    shutil.copytree(scenes, tmp_path / "copy")
    (tmp_path / "copy/JPEGImages/test_0003.jpg").unlink()
    with pytest.raises(SystemExit, match=r"test_0003\.jpg"):
        run("ILOD.PROTOCOL.DATASET", tmp_path / "copy")
    assert not (tmp_path / "out").exists()


def test_the_manuals_outside_method_runs_through_train_net(tmp_path, scenes):
    source = (ROOT / "docs/methods.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "my_method.py").write_text(source)
    command = [
        sys.executable, ROOT / "train_net.py",
        "--config-file", tiny.protocol_file(tmp_path, scenes, QUICK),
        "ILOD.IMPORTS", "my_method.py", "ILOD.METHOD", "ramped", "ILOD.RAMP_ITERS", "2",
    ]  # fmt: skip
    subprocess.run(command, check=True, cwd=tmp_path)
    metrics = (tmp_path / "out/seed0/ramped/step1/metrics.json").read_text().splitlines()[0]
    assert json.loads(metrics)["loss_embedding"] > 0
    (tmp_path / "my_method.py").write_text(source.replace("square()", "abs()"))
    again = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert again.returncode == 1
    assert "the method's code was" in again.stderr
    assert "Traceback" not in again.stderr


def test_a_users_registered_coco_data_trains_without_a_protocol(run, tmp_path, synthetic_coco):
    file = synthetic_coco / "coco/annotations/instances_val2017.json"
    register_coco_instances("my_coco", {}, str(file), str(synthetic_coco / "coco/val2017"))
    run("DATASETS.TRAIN", "my_coco", "DATASETS.TEST", "my_coco", "ILOD.PROTOCOL.INCREMENTS", "[]")
    out = tmp_path / "out/seed0/faster_ilod"
    assert ModelFolder(out).class_names[:2] == ["person", "bicycle"]
    assert results(out)["steps"][0]["per_class"]["toothbrush"]["AP50"] is None


def test_a_protocol_runs_on_coco_json_by_config_alone(run, tmp_path, synthetic_coco):
    data = {
        "DATASET": synthetic_coco / "coco",
        "TRAIN_SPLIT": "train2017",
        "TEST_SPLIT": "val2017",
        "INCREMENTS": "77,3",
    }
    run(*(x for key, value in data.items() for x in (f"ILOD.PROTOCOL.{key}", value)))
    new = results(tmp_path / "out/seed0/faster_ilod")["steps"][1]["new_classes"]
    assert new == ["vase", "wine glass", "zebra"]


def test_the_page_is_written_after_each_finished_step(run, tmp_path, monkeypatch):
    def interrupt(trainer):
        if trainer.cfg.OUTPUT_DIR.endswith("step2"):
            raise KeyboardInterrupt

    monkeypatch.setattr(IncrementalTrainer, "before_step", interrupt)
    with pytest.raises(SystemExit, match="130"):
        run(values={"SOLVER.MAX_ITER": 1})
    out = tmp_path / "out/seed0/faster_ilod"
    assert [row["step"] for row in results(out)["steps"]] == [0, 1]
    assert "star" in (out / "report.html").read_text()
