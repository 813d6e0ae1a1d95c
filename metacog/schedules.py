"""Learning-rate schedules, and how a task's budget of steps is divided into Lightning's epochs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

DEFAULT_EPOCH_COUNT = 20
UNSET_MAX_EPOCHS = (None, -1, 1000)  # Lightning replaces None with 1000


def compute_cosine_factor(step: int, step_count: int) -> float:
    """Falls from 1 at `step` 0 to 0 at `step_count`."""
    return (1 + math.cos(math.pi * step / step_count)) / 2


class StepSchedule(LambdaLR):
    """Its factor depends on `global_step` and not on its own counter."""

    def update_rates(self) -> None:
        """Set the rates for the current `global_step`."""
        self._last_lr = [rate * factor(0) for rate, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):  # a CUDA graph reads it
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def attach_schedule(task: LightningModule, optimizer: Optimizer, compute_factor: Callable[[int], float]) -> Any:
    """The result of `configure_optimizers` that multiplies each initial rate by `compute_factor(task.global_step)`."""
    scheduler = StepSchedule(optimizer, lambda _: compute_factor(task.global_step))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def has_callback(trainer: Trainer, cls: type[Callback]) -> bool:
    """Whether one of the trainer's callbacks is an instance of `cls`."""
    return any(isinstance(item, cls) for item in vars(trainer)["callbacks"])


def has_monitor(trainer: Trainer) -> bool:
    """Whether a callback or scheduler monitors a logged metric, as `EarlyStopping` does."""
    return any(getattr(item, "monitor", None) for item in [*vars(trainer)["callbacks"], *trainer.lr_scheduler_configs])


def count_epochs(trainer: Trainer) -> int:
    """`max_epochs` if it is set; otherwise 1, or `DEFAULT_EPOCH_COUNT` if a monitor or scheduler acts once an epoch."""
    if trainer.max_epochs not in UNSET_MAX_EPOCHS:
        return max(1, trainer.max_epochs or 0)
    has_epoch_scheduler = any(config.interval == "epoch" for config in trainer.lr_scheduler_configs)
    return DEFAULT_EPOCH_COUNT if has_epoch_scheduler or has_monitor(trainer) else 1


class StepLoader:
    """The loader of a task that generates its own data. Its batches are integers, and it has no state to restore."""

    def __init__(self, batch_count: int) -> None:
        self.batch_count = batch_count

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.batch_count))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
