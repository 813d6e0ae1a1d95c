"""Connecting a classifier to the loaders that a Trainer was given."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from metacog.schedules import UNSET_MAX_EPOCHS, StepLoader
from metacog.task import Task

from .data import convert_inputs
from .sources import iter_seeded
from .split import Share


def get_user_loader(data_source: Any) -> Any:
    """The loader of one of Lightning's loops, or None if the task supplies its own batches."""
    owner = data_source.instance
    if not data_source.is_defined():
        return None
    if isinstance(owner, Task) and getattr(type(owner), data_source.name).__module__.startswith("metacog."):
        return None
    loader = data_source.dataloader()
    return None if isinstance(loader, ShareLoader) else loader


class ShareLoader(StepLoader):
    """Stands in for the user's loader. It yields that loader's batches, restricted to the current phase's share."""

    def __init__(self, task: Any) -> None:
        self.task = task

    def __len__(self) -> int:
        return len(Task.train_dataloader(self.task))

    def __iter__(self) -> Iterator[Any]:
        return (list(self.task.sample_batch()) for _ in range(len(self)))


class LoaderSetup(Callback):
    """Makes a training loader the task's data, and checks a test loader against it. It precedes `InitialWeights`."""

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        if not hasattr(task, "attach_source"):
            return
        loops: Any = {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
        if stage == "fit":
            self.attach_train_loader(trainer, task)
            task.check_split()
        elif (loader := get_user_loader(loops[stage]._data_source)) is not None:
            self.attach_evaluation_loader(task, loader, stage)

    def attach_train_loader(self, trainer: Trainer, task: Any) -> None:
        train_source, val_source = trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source
        if not val_source.is_defined():
            val_source.instance = task
        if (loader := get_user_loader(train_source)) is None:
            train_source.instance = task
            return
        if task.seed_count > 1:
            raise ValueError("train_dataloaders: a cohort's seeds would share its batches. Fit one task at a time.")
        if task.novel_classes:
            raise ValueError("novel_classes: cannot be removed from train_dataloaders. Give the Dataset as `data`.")
        task.is_loader_fit, source = True, task.open_source(loader, "train_dataloaders")
        if task.constructor_arguments.get("held_out_data") is None:
            task.separate_sources.pop(Share.HELD_OUT, None)  # an earlier fit's validation loader
            if source.split_error and (val_loader := get_user_loader(val_source)) is not None:
                task.separate_sources[Share.HELD_OUT] = task.open_source(val_loader, "val_dataloaders")
        test_source = trainer.test_loop._data_source
        task.attach_source(source, test_source.instance is vars(trainer).get("datamodule") and test_source.is_defined())
        self.adapt_budget(trainer, task, loader)
        train_source.instance = ShareLoader(task)

    def adapt_budget(self, trainer: Trainer, task: Any, loader: Any) -> None:
        """Unless `updates` was given: at least `max_epochs` passes over `loader`, and all steps within `max_steps`."""
        if "updates" in task.constructor_arguments:
            return
        updates, wager_updates = task.updates, task.steps - task.updates
        if trainer.max_epochs not in UNSET_MAX_EPOCHS:
            with suppress(TypeError):  # a stream has no length
                updates = max(updates, trainer.max_epochs * len(loader) // trainer.accumulate_grad_batches)
        elif trainer.max_steps > 0:
            updates = trainer.max_steps
        if 0 < trainer.max_steps < updates + wager_updates:
            if "wager_updates" not in task.constructor_arguments:
                wager_updates = min(wager_updates, -(-trainer.max_steps * wager_updates // task.steps))
            updates = max(1, trainer.max_steps - wager_updates)
        task.updates, task.steps = updates, updates + wager_updates

    def attach_evaluation_loader(self, task: Any, loader: Any, stage: str) -> None:
        """Build a network that has no data yet. For a test on the training data, score only their test share."""
        task.tests_own_share = False
        if isinstance(loader, Iterator):  # reading it here would consume it
            return
        if task.example_inputs is None:
            batch = next(iter_seeded(loader, 0))
            task.build_network(convert_inputs(batch[0] if isinstance(batch, list | tuple) else batch, False), 2)
        if stage != "test" or task.source is None:
            return
        source = task.open_source(loader, "dataloaders")
        if task.fractions[1] and task.source.has_same_examples(source):
            task.tests_own_share = True
            task.add_note("The test loader has the training data, so only their test share was scored.")
            rank_zero_warn(task.notes[-1])
        else:
            for trained in filter(None, (task.source, task.separate_sources.get(Share.HELD_OUT))):
                trained.check_overlap(source)
