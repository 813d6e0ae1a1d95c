from typing import Any

import torch
from lightning import Callback, Trainer

from metacog import randomness
from metacog.schedules import StepSchedule

CHECKPOINT_KEY = "live_states"


class ResumeState(Callback):
    """Saves each rank's generators, curves, notes, loss scales and `get_resume_state`, so that resuming is exact."""

    def __init__(self) -> None:
        self.loaded_states: list[dict[str, Any]] | None = None

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        state = task.get_resume_state() | {
            "curves": task.curves,
            "notes": task.notes,
            "loss_scales": task.loss_scales,
            "random": randomness.get_state(task.device),
        }
        states = checkpoint[CHECKPOINT_KEY] = [state] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(states, state)

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self.loaded_states = checkpoint[CHECKPOINT_KEY]

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """Restores only now, since Lightning may reseed while it sets up."""
        states, self.loaded_states = self.loaded_states, None
        if states and trainer.global_step:
            if len(states) != trainer.world_size:
                raise ValueError(f"The checkpoint comes from {len(states)} device(s), not {trainer.world_size}.")
            state = states[trainer.global_rank]
            task.curves, task.notes, scales = state["curves"], state.get("notes", []), state.get("loss_scales")
            task.loss_scales = None if scales is None else scales.to(task.device)
            task.set_resume_state(state)
            for config in trainer.lr_scheduler_configs:  # a checkpoint may hold the previous step's rate
                if isinstance(config.scheduler, StepSchedule):
                    config.scheduler.update_rates()
            randomness.set_state(state["random"], task.device)
        elif trainer.global_rank:  # ranks start from one seed, and would draw the same batches and masks
            randomness.seed_all(int(torch.randint(2**31, (trainer.world_size,))[trainer.global_rank]))
