from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision

from metacog.allocator import keep_freed_memory
from metacog.cohort import VmapError, is_separable
from metacog.schedules import UNSET_MAX_EPOCHS, has_callback


def check_batch(task: Any, batch: Any, overridden: str) -> None:
    if not isinstance(batch, int):  # it comes from a user's loader
        task.check_loader(overridden)
        if task.seed_count > 1 and task.trainer.training:
            raise ValueError("train_dataloaders: a cohort's seeds would share its batches. Fit one task at a time.")


class TrainerSetup(Callback):
    """Adapts a Trainer to a task, and refuses what would couple a cohort's seeds or discard training."""

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        keep_freed_memory()
        if task.requires_float32 and trainer.precision in ("64-true", "16-true", "bf16-true"):
            raise ValueError(
                f"precision: {type(task).__name__} needs float32 weights, got {trainer.precision}. "
                "Use 32-true, bf16-mixed or 16-mixed."
            )
        if isinstance(precision := trainer.precision_plugin, MixedPrecision):
            precision.scaler = None  # the task scales each seed's loss itself
        averages_weights = has_callback(trainer, StochasticWeightAveraging)
        if stage == "fit" and averages_weights and trainer.max_epochs in (*UNSET_MAX_EPOCHS, 1):
            raise ValueError("callbacks: StochasticWeightAveraging averages over epochs. Set max_epochs to 2 or more.")

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        task.release_graphs()

    def on_exception(self, trainer: Trainer, task: Any, error: BaseException) -> None:
        task.release_graphs()

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        if task.component_config.is_built and task.wager is not None:
            trained = {
                weight for item in trainer.optimizers for group in item.param_groups for weight in group["params"]
            }
            if (weights := {item for item in task.wager.parameters() if item.requires_grad}) and not weights & trained:
                raise ValueError("configure_optimizers: the wager would stay untrained. Optimise `self.parameters()`.")
        if task.seed_count > 1:
            self.check_cohort(trainer)
        if trainer.strategy.root_device.type == "cpu":
            for optimizer in trainer.optimizers:  # under Lightning this check searches for NVML: 0.3 ms at every step
                vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None

    def check_cohort(self, trainer: Trainer) -> None:
        stops_early = has_callback(trainer, EarlyStopping)
        if stops_early or any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            raise VmapError(
                "EarlyStopping or ReduceLROnPlateau would follow the cohort's mean, and so couple its seeds. "
                "Train them one at a time with --cohort 1."
            )
        for optimizer in trainer.optimizers:
            if not is_separable(optimizer):
                raise VmapError(
                    f"{type(optimizer).__name__} shares statistics among a tensor's elements, and so among a cohort's "
                    "seeds. Use SGD or the Adam family, or train the seeds one at a time with --cohort 1."
                )

    def on_validation_batch_start(
        self, trainer: Trainer, task: Any, batch: Any, index: int, loader_index: int = 0
    ) -> None:
        check_batch(task, batch, "losses")

    def on_test_batch_start(self, trainer: Trainer, task: Any, batch: Any, index: int, loader_index: int = 0) -> None:
        check_batch(task, batch, "test_trials")

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_index: int) -> None:
        check_batch(task, batch, "losses")
        if trainer.world_size > 1:  # DDP omits this under manual optimisation, and a checkpoint has only rank 0's
            for buffer in task.buffers():
                torch.distributed.broadcast(buffer, src=0)
