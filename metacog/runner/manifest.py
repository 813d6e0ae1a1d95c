"""Checking a recipe's cells, and describing them in the run's manifest."""

import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from metacog.config.resolved import Cell, Recipe
from metacog.errors import RecipeError
from metacog.storage.run_directory import FORMAT
from metacog.task import Task

from .algorithm import find_unused_classes, hash_algorithm
from .cohort_plan import CohortPlanner
from .extension import Manifest, assign_cell_ids
from .fingerprint import Fingerprint, fingerprint_cell
from .initial_weights import check_source_run, hash_inputs
from .job import Job, build_unseeded_task
from .metric_names import check_metric_names, find_unknown_names, list_untrained_metrics

LIBRARIES = ("metacog", "torch", "lightning", "numpy", "numba", "scipy", "gymnasium", "minatar", "faiss-cpu")


@dataclass
class RunPlan:
    """A recipe whose every cell has been built once, to find mistakes before training.

    Attributes:
        cells: The manifest's description of each cell.
        fingerprints: The user's code in each cell.
        unknown_metrics: The names in `headline` or `published` that can be checked only after training.
        notices: What the terminal must say before training.
        memory_shares: Each job's `memory_share`, by the index of its cell.
    """

    recipe: Recipe
    cells: list[dict[str, Any]] = field(default_factory=list)
    fingerprints: list[Fingerprint] = field(default_factory=list)
    unknown_metrics: dict[str, str] = field(default_factory=dict)
    notices: set[str] = field(default_factory=set)
    job_class: type[Job] = Job
    memory_shares: dict[int, float] = field(default_factory=dict)

    def build_manifest(self, name: str) -> Manifest:
        """All that a report needs, in plain data."""
        header = self.recipe.header
        return {
            "format": FORMAT,
            "name": name,
            "description": header.description,
            "source": header.published.source if header.published else None,
            "seed": header.seeds.start,
            "seeds": len(header.seeds),
            "cells": assign_cell_ids(self.cells, {}),
            "invocations": [],
        }


def plan_run(recipe: Recipe, output: Path | None, is_local: bool, worker_count: int | None = None) -> RunPlan:
    """Check every cell of `recipe`. Memory and devices are checked only if `is_local`."""
    plan, header = RunPlan(recipe), recipe.header
    cohorts = CohortPlanner(recipe, output, is_local, worker_count, plan.notices)
    unused_classes: set[type] = set()
    used_classes: set[type] = set()
    metric_names: set[str] | None = set()
    for cell in recipe.cells:
        task, options = build_unseeded_task(cell)
        cohort_size, plan.memory_shares[len(plan.cells)] = cohorts.plan_cell(cell, task, options)
        padding = check_source_run(task, header.seeds, cohort_size, output) if task.init_from else []
        plan.fingerprints.append(fingerprint := fingerprint_cell(cell))
        plan.cells.append(describe_cell(cell, task, recipe, cohort_size))
        plan.cells[-1] |= {"code": fingerprint.hashes, "seeds_without_source": padding}
        unused_classes |= (unused := find_unused_classes(cell, task))
        used_classes |= set(cell.model.iter_classes()) - unused
        plan.unknown_metrics |= (unknown := find_unknown_names(type(task), plan.cells[-1]["published"]))
        if metric_names is not None and not metric_names.issuperset(unknown):
            scored = list_untrained_metrics(task)
            metric_names = None if scored is None else metric_names | scored
    for cls in unused_classes - used_classes:
        raise RecipeError(
            f"model.setting: {cls.__name__} would never run, since this setting disables that component. "
            "Setting 6 enables every component."
        )
    if metric_names is not None:
        check_metric_names(plan.unknown_metrics, metric_names)
        plan.unknown_metrics = {}
    return plan


def describe_cell(cell: Cell, task: Task, recipe: Recipe, cohort_size: int) -> dict[str, Any]:
    published, settings = recipe.header.published, cell.settings
    return {
        "labels": cell.labels,
        "settings": settings | {"cohort": cohort_size},
        "algorithm": hash_algorithm(cell, task),
        "data": hash_inputs(task),
        "step_unit": task.step_unit,
        "headline": list(task.headline),
        "published": published.get_values(cell.labels, settings) if published else {},
    }


def get_library_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "unknown"


def describe_invocation(device: str, worker_count: int) -> dict[str, Any]:
    """The circumstances of one command's training: an item of the manifest's `invocations`."""
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": None,
        "device": device,
        "workers": worker_count,
        "platform": platform.platform(),
        "versions": {"python": platform.python_version()} | {name: get_library_version(name) for name in LIBRARIES},
    }
