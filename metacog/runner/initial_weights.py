"""`model.init_from` in a run: checking the source run, and identifying it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from metacog.callbacks.initial_weights import load_initial_weights
from metacog.errors import RecipeError
from metacog.storage.run_directory import list_cohorts
from metacog.storage.weights import read_source_weights
from metacog.task import Task

from .fingerprint import compute_hash


def read_source_states(task: Task, seeds: Sequence[int] | None) -> list[dict[str, Any]]:
    return read_source_weights(str(task.init_from), seeds, 1, task.serialize_arguments())


def hash_tensors(state: dict[str, Any]) -> list[str]:
    """A hash of each tensor in a `state_dict`."""
    return [compute_hash(item.double().numpy().tobytes()) for item in state.values() if isinstance(item, torch.Tensor)]


def hash_inputs(task: Task) -> str | None:
    """A hash of the task's data, and of the weights of the first seed of its `init_from`."""
    if not task.init_from:
        return task.hash_data()
    return compute_hash([task.hash_data(), *hash_tensors(read_source_states(task, None)[0])])


def check_source_run(task: Task, seeds: range, cohort_size: int, output: Path | None) -> list[int]:
    """Check that `task` can start each of `seeds` from its `init_from`.

    Returns:
        The seeds that only pad a cohort and that the source lacks. They start from another seed's weights.
    """
    if output and Path(str(task.init_from)).expanduser().resolve().is_relative_to(output.resolve()):
        raise RecipeError(f"model.init_from: {task.init_from} is the output directory. Use another --output.")
    read_source_states(task, seeds)
    task.seeds = seeds[:1]
    load_initial_weights(task)
    cohorts = list_cohorts(seeds, cohort_size)
    padding = [*range(cohorts[0].start, seeds.start), *range(seeds.stop, cohorts[-1].stop)]
    return [] if not padding or has_seeds(task, padding) else [seed for seed in padding if not has_seeds(task, [seed])]


def has_seeds(task: Task, seeds: Sequence[int]) -> bool:
    try:
        read_source_states(task, seeds)
    except RecipeError:
        return False
    return True
