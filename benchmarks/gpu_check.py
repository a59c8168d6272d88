#!/usr/bin/env python
"""Run the tests that need a GPU, which compare each fast path with the plain one; then time them.

It downloads nothing, and exits with 1 if a test fails. `--device cpu` runs the same tests on a
simulated GPU, and times nothing.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import speed
from benchmarks.workload import add_arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    speed.add_peer_argument(parser)
    parser.set_defaults(device="cuda")
    device = torch.device(parser.parse_args().device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("Error: PyTorch finds no GPU. `--device cpu` runs the tests on a simulated one.")

    environment = dict(os.environ)
    if device.index is not None:  # The tests use the first GPU that they see.
        every = ",".join(map(str, range(torch.cuda.device_count())))
        visible = environment.get("CUDA_VISIBLE_DEVICES", every).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[device.index]
    marker = "gpu" if device.type == "cuda" else "simulated_gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-m", marker, "tests/gpu"]
    failed = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode != 0
    if device.type == "cuda":
        speed.main()
    sys.exit(failed)


if __name__ == "__main__":
    main()
