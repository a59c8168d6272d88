"""The simulated GPU objects to what a real one objects to."""

import pytest
import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator

from simulated_gpu import SimulatedGPU

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: x.pin_memory(),
        lambda x: x.to("cpu", non_blocking=True).tolist(),
    ],
)
def test_a_tensor_in_the_wrong_place_is_an_error(mistake):
    with SimulatedGPU(), pytest.raises(RuntimeError):
        mistake(torch.ones(3, device="cuda"))


def stock_anchors(x):
    generator = DefaultAnchorGenerator(sizes=[16], aspect_ratios=[1], strides=[16])
    generator.cell_anchors._buffers["0"] = x.new_zeros(1, 4)
    return generator([x.view(1, 1, 1, 3)])


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.cpu(),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(3).to(x.device),
        stock_anchors,
    ],
)
def test_a_failed_capture_leaves_pytorch_broken(forbidden):
    with SimulatedGPU():
        x, stream = torch.ones(3, device="cuda"), torch.cuda.current_stream()
        failure = pytest.raises(RuntimeError, match="previous error during capture")
        with failure, torch.cuda.graph(torch.cuda.CUDAGraph()):
            forbidden(x)
        if torch.__version__ < "2.11":  # Some later versions restore the stream.
            assert torch.cuda.current_stream() is not stream
        with pytest.raises(RuntimeError, match="Offset increment outside graph capture"):
            torch.rand(3, device="cuda")
        with pytest.raises(RuntimeError, match="captures_underway"):
            torch.cuda.empty_cache()


def test_a_graph_freezes_python_values_and_owns_no_input():
    with SimulatedGPU():
        x, total, factor = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda"), 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total += x * factor
        assert total.tolist() == [0, 0, 0]
        factor, x[0] = 100, 5
        graph.replay()
        graph.replay()
        assert total.tolist() == [20, 4, 4]
        del x
        with pytest.raises(AssertionError, match="has been freed"):
            graph.replay()


def test_a_graphs_memory_is_of_no_use_to_others_until_it_is_dropped():
    def megabytes(count):
        return torch.zeros(count * 2**20, dtype=torch.uint8, device="cuda")

    with SimulatedGPU(memory=100 * 2**20):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            megabytes(60)
        with pytest.raises(torch.OutOfMemoryError):
            megabytes(60)
        del graph
        assert megabytes(90).is_cuda
        assert torch.cuda.memory_allocated() == 0
