"""The `trainer` section of a recipe."""

from typing import Annotated, Any, Literal

import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from pydantic import Field

from metacog.components.arguments import Count, Fraction, Positive
from metacog.errors import RecipeError
from metacog.schedules import DEFAULT_EPOCH_COUNT


class TrainerOptions:
    """The arguments of Lightning's Trainer that a recipe may set. The number of steps belongs to the task.

    Args:
        accelerator: "auto" uses a GPU if there is one.
        devices: How many devices train. A task that supports DDP shares each job among them.
        precision: Under mixed precision, only matrix products are in half precision.
        gradient_clip_val: The largest norm, or value, of each seed's gradient.
        gradient_clip_algorithm: Whether `gradient_clip_val` bounds the norm or each value.
        logger: Lightning loggers. Each job has its own version of them.
        callbacks: Lightning callbacks.
        max_epochs: How many epochs the task's steps are divided into; by default 1, or 20 if a callback or a
            scheduler acts once an epoch.
        val_check_interval: Validate after this many batches, or after this fraction of an epoch.
        accumulate_grad_batches: How many batches make one optimiser step.

    Example:
        >>> TrainerOptions(accelerator="cpu", max_epochs=5).get_trainer_arguments()["max_epochs"]
        5
    """

    def __init__(
        self,
        accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto",
        devices: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = "auto",
        precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true",
        gradient_clip_val: Positive | None = None,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
        logger: list[Logger] | None = None,
        callbacks: list[Callback] | None = None,
        max_epochs: Count | None = None,
        val_check_interval: Count | Fraction | None = None,
        accumulate_grad_batches: Count | None = None,
    ) -> None:
        self.gpu_count = 0 if accelerator == "cpu" else torch.cuda.device_count()
        self.accelerator = "cuda" if self.gpu_count or accelerator in ("cuda", "gpu") else "cpu"
        self.devices = (self.gpu_count or None) if devices == "auto" else devices
        self.precision, self.loggers, self.callbacks = precision, logger or [], callbacks or []
        self.gradient_clip_val, self.gradient_clip_algorithm = gradient_clip_val, gradient_clip_algorithm
        self.max_epochs, self.val_check_interval = max_epochs, val_check_interval
        self.accumulate_grad_batches = accumulate_grad_batches or 1

    def has_callback(self, cls: type[Callback]) -> bool:
        """Whether one of `callbacks` is an instance of `cls`."""
        return any(isinstance(callback, cls) for callback in self.callbacks)

    def get_trainer_arguments(self) -> dict[str, Any]:
        """The arguments of `Trainer` that do not depend on the devices."""
        default_epoch_count = DEFAULT_EPOCH_COUNT if self.has_callback(StochasticWeightAveraging) else -1
        return {
            "max_epochs": self.max_epochs or default_epoch_count,
            "val_check_interval": self.val_check_interval,
            "check_val_every_n_epoch": None if isinstance(self.val_check_interval, int) else 1,
            "accumulate_grad_batches": self.accumulate_grad_batches,
            "gradient_clip_val": self.gradient_clip_val,
            "gradient_clip_algorithm": self.gradient_clip_algorithm,
            "logger": self.loggers or False,
            "log_every_n_steps": 1,
            "callbacks": list(self.callbacks),
            "enable_checkpointing": self.has_callback(ModelCheckpoint),
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }

    def require_devices(self, count: int) -> None:
        """Refuse what this machine cannot run. The constructor does not, since it also runs on login nodes."""
        if self.accelerator == "cuda" and not self.gpu_count:
            raise RecipeError("trainer.accelerator: cuda was requested, but PyTorch sees no GPU. Use cpu.")
        if 0 < self.gpu_count < count:
            raise RecipeError(f"trainer.devices: {count} were requested, but PyTorch sees {self.gpu_count}.")
        if self.precision == "16-mixed" and not self.gpu_count:
            raise RecipeError("trainer.precision: 16-mixed needs a GPU. On a CPU use bf16-mixed.")
