"""Signals, full disks and folders that are in use."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image

import tiny
from ilod import IncrementalTrainer
from ilod.cli.guard import plain_errors
from ilod.cli.train_net import main

VALUES = {"ILOD.PROTOCOL.INCREMENTS": [3, 2], "SOLVER.MAX_ITER": 5, "SOLVER.CHECKPOINT_PERIOD": 2}


@pytest.fixture
def run(tmp_path, scenes):
    def run(out, *pairs):
        file = tiny.protocol_file(tmp_path, scenes, VALUES)
        main(
            ["--config-file", file, "--resume", "OUTPUT_DIR", str(tmp_path / out), *map(str, pairs)]
        )
        return torch.load(tmp_path / out / "step1/model_final.pth")["model"]

    return run


def during(monkeypatch, iteration, action):
    """Do something just before an iteration of the step that has a teacher."""
    before_step = IncrementalTrainer.before_step

    def patched(trainer):
        if trainer.iter == iteration and trainer.model.teacher:
            action()
        before_step(trainer)

    monkeypatch.setattr(IncrementalTrainer, "before_step", patched)


@pytest.mark.parametrize(
    ("number", "iteration"), [(signal.SIGTERM, 2), (signal.SIGINT, 0), (signal.SIGTERM, 4)]
)
def test_a_signal_saves_first(run, tmp_path, monkeypatch, capsys, number, iteration):
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        during(patch, iteration, lambda: os.kill(os.getpid(), number))
        run("out")
    assert stop.value.code == 128 + number
    assert f"Saved after iteration {iteration + 1}" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    with monkeypatch.context() as patch:
        during(patch, iteration, lambda: pytest.fail("A saved iteration was repeated."))
        resumed = run("out")
    assert tiny.same_state(resumed, run("whole"))
    assert (tmp_path / "out/step1/ilod.json").is_file()


def test_a_full_disk_leaves_the_last_good_checkpoint(run, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            monkeypatch.context() as patch,
            pytest.raises(SystemExit, match=r"0003\.pth cannot be written"),
        ):
            during(
                patch, 3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
            )
            run("out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "out/step1").glob("*.pth")] == ["model_0000001.pth"]
    assert tiny.same_state(run("out"), run("whole"))


def test_only_this_runs_checkpoints_are_pruned(run, tmp_path, monkeypatch):
    foreign = tmp_path / "out/step1/model_0000777.pth"
    during(monkeypatch, 0, foreign.touch)
    run("out", "SOLVER.CHECKPOINT_PERIOD", 1)
    assert sorted(path.name for path in foreign.parent.glob("*.pth")) == [
        foreign.name,
        "model_final.pth",
    ]


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with FileLock(tmp_path / "out/.lock"), pytest.raises(SystemExit, match="in use by another run"):
        run("out")
    assert not (tmp_path / "out/step0").exists()


def test_a_damaged_image_is_reported_before_training(run, tmp_path, scenes):
    shutil.copytree(scenes, tmp_path / "copy")
    path = tmp_path / "copy/JPEGImages/test_0002.jpg"
    Image.open(path).save(path, "PNG")
    content = path.read_bytes()
    path.write_bytes(
        content[:200] + bytes(500) + content[700:]
    )  # Its header and its end are whole.
    with pytest.raises(SystemExit, match=r"test_0002\.jpg"):
        run("out", "ILOD.PROTOCOL.DATASET", tmp_path / "copy")
    assert not (tmp_path / "out").exists()


def test_running_out_of_gpu_memory_says_what_to_lower():
    with pytest.raises(SystemExit, match=r"SOLVER\.IMS_PER_BATCH"), plain_errors():
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "name", ["prototypes.safetensors", "model_final.pth", "config.yaml", "ilod.json"]
)
def test_a_stop_among_the_last_saves_is_made_good(run, tmp_path, monkeypatch, name):
    replace, pairs = Path.replace, ("SOLVER.MAX_ITER", 4)  # A periodic save falls on the last one.

    def stop_at_name(path, target):
        if target == tmp_path / "out/step1" / name:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Path, "replace", stop_at_name)
        run("out", *pairs)
    assert tiny.same_state(run("out", *pairs), run("whole", *pairs))
    resumed, whole = (tmp_path / out / "step1/prototypes.safetensors" for out in ("out", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()
