"""Short trainings and detections, for comparing one way of computing with another."""

import torch
from detectron2.utils.events import EventStorage

import tiny
from ilod.engine import solver
from ilod.engine.monitor import LossMonitor
from ilod.engine.update import Update

CUDA = {"MODEL.DEVICE": "cuda", "INPUT.MIN_SIZE_TRAIN": (96,), "INPUT.MIN_SIZE_TEST": 96}
CUDA |= {"INPUT.MAX_SIZE_TRAIN": 128, "INPUT.MAX_SIZE_TEST": 128}
EAGER = {"ILOD.CUDA_GRAPHS": False}
WIDE, TALL = [(96, 128), (70, 99)], [(128, 90), (100, 96)]


def batches(count=4, sizes=WIDE):
    return [tiny.batch(sizes, [seed % 4, 1], seed=seed) for seed in range(count)]


def train(model, inputs, values=(), make_optimizer=solver.build_optimizer, between=None):
    """The losses of each iteration and the final weights, on the host."""
    schedule = {"SOLVER.MAX_ITER": len(inputs), "ILOD.SOLVER.DECAY_SHARE": 0.8}
    cfg = tiny.config("c4", dict(values) | schedule)
    optimizer = make_optimizer(cfg, model)
    scheduler, update = solver.build_lr_scheduler(cfg, optimizer), Update(model, optimizer, 5.0)
    losses, monitor = [], LossMonitor()
    with EventStorage() as storage:
        for storage.iter, batch in enumerate(inputs):
            torch.manual_seed(storage.iter)
            if between is not None:
                between(storage.iter)
            scalars = update(batch)
            monitor.add(storage, scalars, wait=True)
            losses.append(scalars.values.cpu())
            assert isinstance(optimizer.param_groups[0]["lr"], float)
            scheduler.step()
    return torch.stack(losses), {key: x.cpu() for key, x in model.state_dict().items()}


def detect(model, inputs):
    """The boxes and scores of each image of each batch."""
    found = [result["instances"] for batch in inputs for result in model.eval()(batch)]
    return [(x.pred_boxes.tensor, x.scores) for x in found]
