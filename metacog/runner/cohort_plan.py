"""Choosing each cell's cohort size."""

from dataclasses import dataclass, field
from pathlib import Path

import psutil

from metacog.config.resolved import Cell, Recipe
from metacog.config.trainer import TrainerOptions
from metacog.errors import RecipeError
from metacog.storage.run_directory import RunDirectory
from metacog.task import Task

from .extension import flatten_settings
from .memory import GpuBudget, declares_cohorts, split_seeds
from .validation import check_host_memory, check_trainer


@dataclass
class CohortPlanner:
    """The size is the recipe's `cohort`; or else that of the stored run, what fits on the GPU, or the task's default.

    Attributes:
        is_local: Whether the jobs use this machine's memory and devices.
        worker_count: The value of `--workers`.
        notices: What the terminal must say before training.
    """

    recipe: Recipe
    output: Path | None
    is_local: bool
    worker_count: int | None
    notices: set[str]
    budgets: dict[int, GpuBudget] = field(default_factory=dict)

    def __post_init__(self) -> None:
        directory = RunDirectory(self.output) if self.output else None
        self.stored_cells = directory.read_manifest()["cells"] if directory and directory.has_jobs() else []

    def plan_cell(self, cell: Cell, task: Task, options: TrainerOptions) -> tuple[int, float]:
        """The cohort size, and the fraction of its device's memory that each job takes.

        Raises:
            RecipeError: If such a job cannot be trained, or does not fit in memory.
        """
        fixed_size = self.recipe.header.cohort or self.find_stored_size(cell)
        if (size := fixed_size or task.cohort) > 1 and not task.can_stack:
            if not task.has_store:
                raise RecipeError(
                    f"cohort: {type(task).__name__} trains one seed at a time, so it must be 1, got {size}."
                )
            self.notices.add(f"{task.describe_stacking_obstacle()}, so it trains one seed in each job.")
            size = 1
        check_trainer(task, options, size)
        if not self.is_local:
            return size, 0.0
        options.require_devices(gpu_count := options.devices or 1)
        if options.accelerator == "cpu":
            check_host_memory(task, size)
            return size, size * task.estimate_memory() / psutil.virtual_memory().available
        budget, share = self.budgets.setdefault(gpu_count, GpuBudget(gpu_count)), 1.0
        if declares_cohorts(task) and cell.rank_count == 1:
            worker_share, seed_share = budget.compute_shares(task)
            if not fixed_size and accepts_cohorts(task, options):
                job_share = 1 / -(-(self.worker_count or 1) // gpu_count) - worker_share
                max_size = max(1, int(job_share / seed_share))
                size = split_seeds(self.recipe.header.seeds, max_size, len(self.recipe.cells), gpu_count)
            share = worker_share + size * seed_share
        check_host_memory(task, size)
        budget.check_job(task, size)
        return size, share

    def find_stored_size(self, cell: Cell) -> int | None:
        for stored in self.stored_cells:
            size = stored["settings"]["cohort"]
            if flatten_settings(stored) == flatten_settings({"settings": cell.settings | {"cohort": size}}):
                return size
        return None


def accepts_cohorts(task: Task, options: TrainerOptions) -> bool:
    try:
        check_trainer(task, options, cohort_size=2)
    except RecipeError:
        return False
    return True
