"""A trainer's progress on the console."""

from detectron2.engine import HookBase

from ..console import Meter

__all__ = ["ProgressHook"]


class ProgressHook(HookBase):
    def __init__(self, title: str) -> None:
        self.title = title
        self.meter: Meter | None = None

    def before_train(self) -> None:
        self.meter = Meter(self.title, self.trainer.max_iter, self.trainer.start_iter)

    def after_step(self) -> None:
        if self.meter:
            loss = self.trainer.storage.history("total_loss").avg(20)
            self.meter.update(self.trainer.iter + 1, f", loss {loss:.3f}")

    def after_train(self) -> None:
        if self.meter:
            self.meter.close()
