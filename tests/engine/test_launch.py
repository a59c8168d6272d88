"""Two gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import tiny
from ilod.cli.train_net import main
from ilod.experiment.locks import locked

ROOT = Path(__file__).resolve().parents[2]
VALUES = {"ILOD.PROTOCOL.INCREMENTS": [3, 2], "SOLVER.MAX_ITER": 3}
ENVIRONMENT = os.environ | {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
SPY = """
import os, torch, ilod
from detectron2.utils import comm

@ilod.register_method("spy")
class Spy(ilod.methods.Completion):
    def after_train(self, trainer):
        super().after_train(trainer)
        torch.save(trainer.model.state_dict(), f"rank{comm.get_rank()}.pth")

@ilod.register_method("dying")
class Dying(ilod.Method):
    def losses(self, step):
        if comm.get_rank() == 1:
            os.kill(os.getpid(), 9)
        return super().losses(step)
"""
GRADIENTS = """
import torch, tiny
from pathlib import Path
from detectron2.utils import comm
from ilod.engine.launch import average_gradients, launch
from ilod.modeling.kernels.checks import relative_error

from ilod.modeling.sampling import Sample, Samples, sample

def main():
    folder = Path(f"rank{comm.get_rank()}")
    folder.mkdir()
    model = tiny.student(folder, "fpn", {"ILOD.DISTILL.ROI_SAMPLES": 12})
    weights = [x for x in model.parameters() if x.requires_grad]
    batch = model.collate(tiny.batch([(96, 128), (80, 100)] * 2, [3, 1, 0, 2]))
    samples = sample(model.runtime().outputs(batch)[0], batch.targets)
    expected = torch.autograd.grad(sum(model.losses(batch, samples).values()), weights)
    own = slice(2 * comm.get_rank(), 2 * comm.get_rank() + 2)
    share = Samples(*(Sample(*(x[own] for x in drawn)) for drawn in samples))
    sum(model.losses(batch.select(own), share).values()).backward()
    assert relative_error(weights[0].grad, expected[0]) > 1e-2
    average_gradients(weights)
    assert all(relative_error(x.grad, y) < 1e-3 for x, y in zip(weights, expected))

if __name__ == "__main__":
    launch(main, on_gpu=False, processes=2)
"""


def start(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **pipes)


def finish(process, code=0):
    printed = process.communicate(timeout=240)[0]
    assert process.returncode == code, printed
    return printed


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def train_net(tmp_path, scenes):
    (tmp_path / "spy.py").write_text(SPY)
    file = tiny.protocol_file(tmp_path, scenes, VALUES)
    return [ROOT / "train_net.py", "--config-file", file]


def test_two_machines_end_with_equal_weights_and_one_processs_ap(tmp_path, train_net, port):
    where = "--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{port}"
    settings = "ILOD.IMPORTS", str(tmp_path / "spy.py"), "ILOD.METHOD", "spy"
    ranks = [
        start(tmp_path, *train_net, *where, "--machine-rank", rank, *settings) for rank in (0, 1)
    ]
    assert ["Mean AP50" in finish(rank) for rank in ranks] == [True, False]
    assert tiny.same_state(*(torch.load(tmp_path / f"rank{rank}.pth") for rank in (0, 1)))

    step = tmp_path / "out/seed0/spy/step1"
    together = json.loads((step / "evaluation.json").read_text())["results"]
    main([*train_net[1:], "--eval-only", *settings])
    assert json.loads((step / "evaluation.json").read_text())["results"] == together


def test_averaged_gradients_equal_one_processs(tmp_path):
    (tmp_path / "gradients.py").write_text(GRADIENTS)
    finish(start(tmp_path, "gradients.py"))


def test_a_dead_process_ends_the_run(tmp_path, train_net):
    settings = "ILOD.IMPORTS", "spy.py", "ILOD.METHOD", "dying"
    assert "SIGKILL" in finish(start(tmp_path, *train_net, "--num-gpus", 2, *settings), code=1)


def test_add_under_torchrun(tmp_path, scenes, stock_model, port):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    add = "-m", "ilod", "add", *stock_model, scenes, "--out", "added", "--iters", 2
    printed = finish(start(tmp_path, *torchrun, "--master-port", port, *add))
    assert printed.count("The model is in") == 1
    assert json.loads((tmp_path / "added/results.json").read_text())["retention"]["pictures"] == 6


def wait_for_a_folder(rank, folder):
    store, patience = f"file://{folder}/store", timedelta(seconds=2)
    torch.distributed.init_process_group("gloo", store, patience, 2, rank)
    with locked(folder, shared=True):
        (folder / f"{rank}.entered").touch()


def test_processes_wait_for_another_run_for_longer_than_a_collective_may_take(tmp_path):
    holder = "import filelock, sys, time; (x := filelock.FileLock(sys.argv[1])).acquire(); print()"
    command = [sys.executable, "-uc", f"{holder}; time.sleep(4)", tmp_path / ".shared.lock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        start = torch.multiprocessing.start_processes
        start(wait_for_a_folder, (tmp_path,), 2, start_method="fork")
        assert other.poll() == 0
    assert len(list(tmp_path.glob("*.entered"))) == 2
