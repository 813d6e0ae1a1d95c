"""A job that restores the end of training from the source run, instead of training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from metacog import randomness
from metacog.runner.job import Job, build_unseeded_task
from metacog.storage.files import load_tensors
from metacog.storage.run_directory import get_cohort
from metacog.storage.weights import read_cohort_weights
from metacog.task import Task

from .recipe import EvaluationCell

UNRECORDED_STATE_NOTE = "The source run did not record its generators' state, so these test trials are new ones."
MISMATCH_NOTE = (
    "Nothing was overridden, yet the result differs from the source run's. The device, a library or the task's code "
    "has changed, the environment does not repeat from a seed, or the test reads state that is not in `state_dict`."
)


@dataclass(frozen=True)
class EvaluationJob(Job):
    """Tests the source's networks of `seeds`. The record keeps their weights, curves and notes."""

    activity = "Testing"

    cell: EvaluationCell

    def hash_inputs(self) -> str | None:
        return build_unseeded_task(self.cell)[0].hash_data()

    def read_source_record(self) -> tuple[dict[str, Any], list[int]]:
        """The record of the source's job, and the rows that `seeds` have in it."""
        source = self.cell.source
        cohort = get_cohort(source.stored, self.seeds.start)
        return load_tensors(source.directory.get_job_path(source.stored, cohort)), list(map(cohort.index, self.seeds))

    def build_members(self) -> list[Task]:
        members, source = super().build_members(), self.cell.source
        for task, state in zip(members, read_cohort_weights(source.directory, source.stored, self.seeds), strict=True):
            task.load_state_dict(state)
        return members

    def fit_task(self, trainer: Trainer, task: Task) -> None:
        record, rows = self.read_source_record()
        task.notes, state = list(record["notes"]), record.get("test_state", {})
        task.curves = {
            name: dict(zip(record["curve_steps"][name].tolist(), values[rows].T.tolist(), strict=True))
            for name, values in record["curves"].items()
        }
        loop = trainer.fit_loop.epoch_loop  # Lightning has no setter for `global_step`
        automatic, manual = loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress
        automatic.optimizer.step.total.completed = manual.total.completed = state.get("global_step", task.steps)
        if (lesion := self.cell.lesion) and lesion.is_active:
            check_called = lesion.attach_hook(task, self.seeds)
            vars(trainer)["callbacks"].append(LambdaCallback(on_test_end=lambda *_: check_called()))
        randomness.seed_all((self.seeds.start + 2**31) % 2**32)  # or the test would repeat training's first batches
        if state:
            randomness.set_state(state["random"], trainer.strategy.root_device)

    def fit_and_test(self, trainer: Trainer) -> dict[str, Any]:
        record = super().fit_and_test(trainer)
        source, rows = self.read_source_record()
        shared_names = record["metrics"].keys() & source["metrics"].keys()
        pairs = ((record["metrics"][name], source["metrics"][name][rows]) for name in shared_names)
        if not self.cell.changed_keys and not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            record["notes"].append(MISMATCH_NOTE if "test_state" in source else UNRECORDED_STATE_NOTE)
        return record
