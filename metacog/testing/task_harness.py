"""Short, silent runs of a task under a plain Trainer."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.warnings import PossibleUserWarning

from metacog import randomness
from metacog.callbacks.budget import INCOMPLETE
from metacog.task import Task

TaskFactory = Callable[[], Task]

DEFAULT_MAX_STEPS = 20
TRAINING_SEED, TEST_SEED = 100, 200


@contextmanager
def create_checkpoint_path() -> Iterator[Path]:
    """A path in a temporary directory, which is deleted on exit."""
    with TemporaryDirectory() as directory:
        yield Path(directory, "task.ckpt")


@contextmanager
def create_trainer(**options: Any) -> Iterator[Trainer]:
    """A CPU Trainer that writes no file, and reports neither its setup nor that training ended early."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.INFO))
    disabled_features = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    options |= dict.fromkeys(disabled_features, False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", f"{INCOMPLETE}|.*LeafSpec")  # the second is Lightning's own deprecation
            yield Trainer(accelerator="cpu", devices=1, max_epochs=1, **options)
    finally:
        logging.disable(previous_level)


class SaveCheckpoint(Callback):
    """Saves one checkpoint, after `batch_count` batches."""

    def __init__(self, path: Path, batch_count: int) -> None:
        self.path, self.batch_count = path, batch_count

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        if batch_index + 1 == self.batch_count:
            trainer.save_checkpoint(self.path, weights_only=False)


@dataclass
class TaskHarness:
    """Builds tasks from `factory`, and trains each for at most `max_steps` calls of `training_step`."""

    factory: TaskFactory
    max_steps: int

    def build_task(self, seed: int = 0) -> Task:
        randomness.seed_all(seed)
        if not isinstance(task := self.factory(), Task):
            raise TypeError(f"factory: must return a Task, and returned a {type(task).__name__}.")
        return task

    def count_steps(self, task: Task) -> int:
        return min(task.count_batches(), self.max_steps)

    def fit_task(self, task: Task, checkpoint: Path | None = None, **options: Any) -> Task:
        """Train `task`. A resumed run starts from other generator states, which `checkpoint` must replace."""
        randomness.seed_all(TRAINING_SEED + bool(checkpoint))
        with create_trainer(limit_train_batches=self.count_steps(task), **options) as trainer:
            trainer.fit(task, ckpt_path=checkpoint, weights_only=True)
        return task

    def test_task(self, task: Task) -> Task:
        """Fill the task's `trials` and `scores`, always from the same generator states."""
        randomness.seed_all(TEST_SEED)
        with create_trainer() as trainer:
            trainer.test(task, verbose=False)
        return task
