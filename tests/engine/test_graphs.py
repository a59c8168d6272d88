"""The captured step, on a CPU stand-in for CUDA graphs.

As a graph does, the stand-in replays a fixed list of operators on fixed tensors. Python code,
Python numbers and shapes are frozen at recording, and recording itself changes no weight.
"""

import pytest
import torch
from detectron2.utils.events import EventStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from ilod import Method, register_method
from ilod.engine import solver
from ilod.engine.update import Update
from ilod.graphs import Replayer
from ilod.methods import FasterILOD
from ilod.modeling.batch import Canvases, Layout, collate


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read values"
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tree_leaves(given.get(argument.name, []))
                self.undo += [(x, x.detach().clone()) for x in written]
        result = func(*args, **kwargs)
        if not func.is_view:
            self.calls.append((func, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


class TapeRecorder:
    def run(self, function):
        return function()

    def record(self, function):
        with torch.random.fork_rng(devices=[]), Tape() as tape:
            result = function()
        for tensor, before in reversed(tape.undo):
            tensor.data.copy_(before)
        return tape.replay, result


def captured(model):
    """Make a model on the CPU behave as on a GPU."""
    model.collate = lambda inputs: collate(inputs, model.device, Layout(5, 32, Canvases(96, 128)))
    model.runtime().replayer = Replayer(TapeRecorder())
    return model.runtime().replayer


def batches():
    wide, tall = [(96, 128), (70, 99)], [(128, 90), (100, 96)]
    plan = [(wide, 2), (wide, 5), (tall, 1), (wide, 0), (tall, 3), (wide, 40), (tall, 2), (wide, 1)]
    return [tiny.batch(sizes, [count, 1], seed=i) for i, (sizes, count) in enumerate(plan)]


def train(tmp_path, kind, values, use_graphs, make_optimizer=solver.build_optimizer):
    cfg = tiny.config(kind, values | {"SOLVER.MAX_ITER": 8, "ILOD.SOLVER.DECAY_SHARE": 0.8})
    model = tiny.student(tmp_path, kind, values)
    replayer = captured(model)
    if not use_graphs:
        model.runtime().replayer = None
    optimizer = make_optimizer(cfg, model)
    scheduler, update = solver.build_lr_scheduler(cfg, optimizer), Update(model, optimizer, 5.0)
    torch.manual_seed(1)
    losses = []
    with EventStorage() as storage:
        for storage.iter, inputs in enumerate(batches()):
            losses.append(update(inputs).values.clone())
            assert isinstance(optimizer.param_groups[0]["lr"], float)
            scheduler.step()
    return torch.stack(losses), model.state_dict(), replayer


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("c4", "faster_ilod"),
        ("fpn", "faster_ilod"),
        ("fpn", "finetune"),
        ("c4", "ilod"),
        ("c4", "mma"),
        ("c4", "completion"),
        ("fpn", "completion"),
    ],
)
def test_replayed_training_equals_eager_training(tmp_path, kind, method):
    *found, replayer = train(tmp_path, kind, {"ILOD.METHOD": method}, True)
    *expected, _ = train(tmp_path, kind, {"ILOD.METHOD": method}, False)
    assert len(replayer.graphs) == 2
    torch.testing.assert_close(found, expected)


def test_a_users_optimizer_steps_outside_the_graph(tmp_path):
    def rmsprop(cfg, model):
        return torch.optim.RMSprop([x for x in model.parameters() if x.requires_grad], 1e-5)

    *found, replayer = train(tmp_path, "c4", {}, True, rmsprop)
    assert len(replayer.graphs) == 2
    torch.testing.assert_close(found, list(train(tmp_path, "c4", {}, False, rmsprop)[:2]))


@register_method("ramp")
class Ramp(FasterILOD):
    calls = 0

    def losses(self, step):
        self.calls += 1
        return super().losses(step) | {"loss_ramp": torch.ones(()) * self.calls}


def test_an_outside_method_is_not_captured_unless_it_asks(tmp_path):
    assert not Ramp.capturable
    assert not Method.capturable
    losses, _, replayer = train(tmp_path, "c4", {"ILOD.METHOD": "ramp"}, True)
    assert not replayer.graphs
    assert losses[:, -3].tolist() == list(range(1, 9))


def test_replayed_detection_equals_eager_detection(tmp_path):
    model = tiny.student(tmp_path, "fpn").eval()
    replayer = captured(model)
    found = [[x["instances"].scores for x in model(inputs)] for inputs in batches()]
    assert len(replayer.graphs) == 2
    model.runtime().replayer = None
    expected = [[x["instances"].scores for x in model(inputs)] for inputs in batches()]
    torch.testing.assert_close(found, expected)


def test_endless_shapes_do_not_make_endless_graphs():
    replayer = Replayer(TapeRecorder())
    for length in range(200):
        for value in 1, 2, 3:
            assert replayer(torch.sum, [torch.full((length,), value)]) == length * value
    assert len(replayer.graphs) == Replayer.LIMIT
    assert len(replayer.warm) <= Replayer.LIMIT


def test_a_failed_recording_falls_back_to_eager_calls():
    class Failing(TapeRecorder):
        def record(self, function):
            raise RuntimeError("operation not permitted when stream is capturing")

    replayer = Replayer(Failing())
    assert [replayer(torch.neg, [torch.tensor(x)]) for x in range(4)] == [0, -1, -2, -3]
