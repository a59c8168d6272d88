"""The default yardstick: stock Detectron2 fine-tuning, which runs no teacher, and detection.

A file given to `speed.py --peer` has the same two classes.
"""

import torch
from detectron2.utils.events import EventStorage
from torch import nn


class StockDetect:
    def __init__(self, model: nn.Module, autocast: torch.dtype | None, channels_last: bool) -> None:
        self.model, self.dtype = model.eval(), autocast
        if channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, batch: list[dict]) -> dict:
        device = next(self.model.parameters()).device.type
        with torch.autocast(device, self.dtype, enabled=self.dtype is not None):
            return self.model(batch)

    @torch.no_grad()
    def __call__(self, batch: list[dict]) -> list:
        return [result["instances"].to("cpu") for result in self.forward(batch)]


class StockStep:
    def __init__(
        self,
        teacher: nn.Module,
        student: nn.Module,
        autocast: torch.dtype | None,
        channels_last: bool,
    ) -> None:
        self.forward = StockDetect(student, autocast, channels_last).forward
        trainable = [weight for weight in student.train().parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, lr=1e-6, momentum=0.9, weight_decay=1e-4)

    def __call__(self, batch: list[dict]) -> float:
        self.optimizer.zero_grad()
        with EventStorage():
            total = torch.stack(list(self.forward(batch).values())).sum()
        total.backward()
        self.optimizer.step()
        return total.item()
