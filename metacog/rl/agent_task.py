"""The base class of tasks that act in environments."""

from collections.abc import Mapping
from typing import Any

from lightning import Callback, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from metacog.errors import RecipeError
from metacog.schedules import StepSchedule, has_callback
from metacog.task import Task

from .spaces import ByteInputModule


class CloseActor(Callback):
    """Closes the training environments however a fit ends. A LightningModule has no hook for exceptions."""

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        task.close_actor()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        task.close_actor()


class AgentTask(Task):
    """A task that collects its own experience, and makes several updates in a `training_step`."""

    supports_vmap, supports_ddp, generates_data = False, True, True
    step_unit = "frame"

    actor: Any = None
    """The collector of training, which exists once training has begun."""

    def close_actor(self) -> None:
        """Close the training environments, if they are open."""
        if self.actor is not None:
            self.actor.close()

    def step_schedulers(self, interval: str, count: int = 1) -> None:
        """Lightning leaves this to a module that optimises manually."""
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval:
                continue
            if isinstance(config.scheduler, StepSchedule):
                config.scheduler.update_rates()
            elif isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.step(self.trainer.callback_metrics["val_loss"])
            else:
                for _ in range(count):
                    config.scheduler.step()

    def on_weights_loaded(self, weights: Mapping[str, Any]) -> None:
        for path, module in self.named_modules():
            is_loaded = isinstance(module, ByteInputModule) and any(name.startswith(f"{path}.") for name in weights)
            if is_loaded and (had_counts := f"{path}.has_counts" in weights) != (module.has_counts is not None):
                raise RecipeError(
                    f"model.init_from: only {self.init_from if had_counts else 'this model'} reads its bytes as "
                    "unscaled counts, so the weights would get other inputs. Use that run's model.preprocess, which "
                    "is false for a run of format 1."
                )

    def configure_callbacks(self) -> list[Callback]:
        return super().configure_callbacks() + ([] if has_callback(self.trainer, CloseActor) else [CloseActor()])

    def on_train_epoch_end(self) -> None:
        self.step_schedulers("epoch")
