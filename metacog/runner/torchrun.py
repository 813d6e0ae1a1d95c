"""A run that torchrun has started. Rank 0 writes the run directory, and all ranks train each job together."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from metacog.callbacks.checkpoint import JobInterrupted
from metacog.config.resolved import Recipe
from metacog.errors import RecipeError, RunError
from metacog.processes.inheritance import deserialize, get_import_path, prepare_process, serialize
from metacog.storage.run_directory import MANIFEST

from .job import Job, ProgressHandler
from .pool import Failures, Pool
from .ranks import Rank


def is_under_torchrun() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


class TorchrunPool(Pool):
    """Runs jobs in the processes that torchrun has started, on one node or several."""

    is_local = False

    def __init__(self, workers: int | None) -> None:
        if workers not in (None, 1):
            raise RecipeError("workers: under torchrun all the processes train one job at a time. Leave it out.")
        super().__init__(1)
        self.rank = Rank(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))

    def add_device_count(self, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        if overrides.get("trainer.devices", self.rank.count) != self.rank.count:
            raise RecipeError(f"trainer.devices: torchrun has started {self.rank.count} in all. Leave it out.")
        return {**overrides, "trainer.devices": self.rank.count}

    def join_process_group(self, recipe: Recipe) -> None:
        for cell in recipe.cells:
            if cell.rank_count != self.rank.count:
                raise RecipeError(
                    f"model: {cell.model.cls.__name__} trains each seed on one device, and does not support DDP. "
                    "Distribute its jobs with --workers or --slurm."
                )
        prepare_process()
        sys.path[:] = get_import_path()
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
        if not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.device_count() else "gloo")

    def plan_workers(self, jobs: Sequence[Job]) -> tuple[str, int]:
        return super().plan_workers(jobs)[0], self.rank.count

    def run_jobs(self, jobs: Sequence[Job], directory: Path, report_progress: ProgressHandler) -> Failures:
        """A job that fails ends the run, since the other ranks may be blocked at any point of it."""
        self.broadcast_jobs(directory, jobs)
        for index, job in enumerate(jobs):
            try:
                job.run_first_rank(0, lambda fraction: report_progress(index + fraction), self.rank)  # noqa: B023
            except JobInterrupted:
                sys.exit(128 + signal.SIGTERM)
        return []

    def run_other_rank(self) -> Path:
        """Train the jobs that rank 0 broadcasts until it broadcasts none, and return the run directory."""
        while True:
            directory, jobs = self.broadcast_jobs()
            if not jobs:
                return directory
            for job in jobs:
                if not job.run_other_rank(self.rank):
                    sys.exit(128 + signal.SIGTERM)

    def broadcast_jobs(self, directory: Path = Path(), jobs: Sequence[Job] = ()) -> tuple[Path, Sequence[Job]]:
        """Return rank 0's arguments on every rank."""
        distributed.broadcast_object_list(messages := [serialize((directory.absolute(), jobs))])
        directory, jobs = deserialize(messages[0])
        distributed.all_gather_object(is_visible := [False] * self.rank.count, (directory / MANIFEST).exists())
        if not all(is_visible):
            raise RunError(f"output: rank {is_visible.index(False)} cannot see {directory}. Use a shared file system.")
        return directory, jobs
