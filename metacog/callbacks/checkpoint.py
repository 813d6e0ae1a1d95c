"""The checkpoints from which an interrupted job resumes."""

import signal
import time
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from metacog.errors import SimulatorError
from metacog.storage.files import load_tensors, save_tensors

CHECKPOINT_INTERVAL_SECONDS = 30.0


class JobInterrupted(BaseException):
    """The job received SIGTERM, and has saved its state."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them with checksums and migration, without running stored code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_tensors(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_tensors(Path(path))


class TimedCheckpoint(Callback):
    """Saves a checkpoint every 30 seconds and on a `SimulatorError`. On SIGTERM it saves and raises `JobInterrupted`.

    Args:
        path: The checkpoint file.

    Example:
        >>> TimedCheckpoint(Path("job.ckpt")).received_sigterm
        False
    """

    def __init__(self, path: Path) -> None:
        self.path, self.save_time = path, time.monotonic()
        self.received_sigterm, self.previous_step = False, 0

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.previous_step = trainer.global_step
        signal.signal(signal.SIGTERM, self.handle_sigterm)  # Lightning restores the previous handler after the fit

    def handle_sigterm(self, *_: Any) -> None:
        self.received_sigterm = True

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        has_stepped, self.previous_step = trainer.global_step > self.previous_step, trainer.global_step
        if trainer.global_step >= task.steps or (task.automatic_optimization and not has_stepped):
            return  # a checkpoint would lose the accumulated gradients
        is_true_on_any_rank = partial(trainer.strategy.reduce_boolean_decision, all=False)  # ranks must save together
        is_due = time.monotonic() - self.save_time > CHECKPOINT_INTERVAL_SECONDS
        if is_true_on_any_rank(self.received_sigterm or is_due) and not trainer.should_stop:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.save_time = time.monotonic()
            if is_true_on_any_rank(self.received_sigterm):
                raise JobInterrupted

    def on_exception(self, trainer: Trainer, task: Any, error: BaseException) -> None:
        if isinstance(error, SimulatorError) and trainer.training and trainer.world_size == 1:
            trainer.save_checkpoint(self.path, weights_only=False)
