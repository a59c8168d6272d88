import contextlib
import math

import pytest
import torch

from ilod.modeling import graphs, kernels
from simulated_gpu import SimulatedGPU


@pytest.fixture
def simulate():
    """Opens a simulated GPU. A test takes the violations that it expects out of `violations`."""

    @contextlib.contextmanager
    def simulated(**options):
        kernels.select_kernels.cache_clear()
        with SimulatedGPU(**options) as gpu:
            yield gpu
        kernels.select_kernels.cache_clear()
        assert gpu.violations == []

    return simulated


@pytest.fixture(
    params=[
        pytest.param("real", marks=pytest.mark.gpu),
        pytest.param("simulated", marks=pytest.mark.simulated_gpu),
    ]
)
def card(request, simulate, monkeypatch):
    """Runs a test on the real GPU, if there is one, and on a simulated one. Says which it is."""
    if request.param == "simulated":
        with simulate(capability=(8, 0)) as request.node.simulation:
            yield request.param
    else:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        monkeypatch.setattr(graphs.Replayer, "MAX_BACKLOG", math.inf)  # Even for no gain.
        yield request.param
