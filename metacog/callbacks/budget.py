from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities import rank_zero_warn

from metacog.schedules import has_callback

INCOMPLETE = "Training is incomplete"


class StepBudget(Callback):
    """Stops training at `task.steps`, and adds a note if something else stopped it sooner."""

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        """While `configure_optimizers` runs, `trainer.estimated_stepping_batches` is at most `task.steps`."""
        self.max_steps = trainer.max_steps
        if stage == "fit" and not 0 <= trainer.max_steps <= task.steps:
            trainer.fit_loop.epoch_loop.max_steps = task.steps

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self.max_steps

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.on_train_batch_end(trainer, task)

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if trainer.global_step >= task.steps:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, task: Any) -> None:
        task.notes = [note for note in task.notes if not note.startswith(INCOMPLETE)]
        if trainer.global_step < task.steps:
            cause = f"it stopped after {trainer.global_step:,} of {task.steps:,} steps"
        elif has_callback(trainer, StochasticWeightAveraging) and trainer.current_epoch < (trainer.max_epochs or 0):
            cause = (
                f"its {task.steps:,} steps ended after {trainer.current_epoch} epochs, before "
                "StochasticWeightAveraging applied its average. Set max_epochs to a divisor of the steps"
            )
        else:
            return
        task.notes.append(f"{INCOMPLETE}: {cause}.")
        rank_zero_warn(task.notes[-1])
