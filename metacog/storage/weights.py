"""Reading trained weights from a run directory."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from metacog.config import trees
from metacog.errors import RecipeError, join_truncated

from .files import CorruptFileError, load_tensors
from .run_directory import RunDirectory, get_cohort, get_seeds

MAX_LISTED_CELLS = 6


def read_cohort_weights(directory: RunDirectory, cell: dict[str, Any], seeds: Sequence[int]) -> list[dict[str, Any]]:
    """The `state_dict` of each of `seeds` in the manifest's `cell`. Each job file is read once."""
    states, load_job = [], cache(load_tensors)
    for seed in seeds:
        cohort = get_cohort(cell, seed)
        if not (path := directory.get_job_path(cell, cohort)).exists():
            raise RecipeError(f"seed: {seed} has not finished training in {directory.path}.")
        try:
            states.append({name: values[seed - cohort.start] for name, values in load_job(path)["weights"].items()})
        except CorruptFileError as error:
            raise RecipeError(f"{error}. Repeat that run's command to train the job again.") from None
    return states


def read_source_weights(
    run: str | Path, seeds: Sequence[int] | None, seed_count: int, arguments: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The weights for `model.init_from`.

    Args:
        run: A run directory, or one cell of it as `RUN/jobs/cell-N`.
        seeds: The seeds to read; by default the run's first `seed_count`.
        seed_count: The size of the cohort.
        arguments: The constructor arguments of the task that starts from the weights. They select a sweep's cell.
    """
    try:
        directory, manifest, cell = find_source_cell(run, arguments)
        first, last = get_seeds(manifest)[0], get_seeds(manifest)[-1]
        seeds, size = seeds or range(first, first + seed_count), cell["settings"]["cohort"]
        for seed in seeds:  # those that pad the run's cohorts were trained too
            if not first // size <= seed // size <= last // size or seed in cell.get("seeds_without_source", ()):
                raise RecipeError(f"{run} has seeds {first} to {last}, not {seed}. Add seeds to that run.")
        return read_cohort_weights(directory, cell, seeds)
    except RecipeError as error:
        raise RecipeError(f"model.init_from: {error}") from None


def find_source_cell(
    run: str | Path, arguments: Mapping[str, Any]
) -> tuple[RunDirectory, dict[str, Any], dict[str, Any]]:
    """The directory, its manifest and the cell that `model.init_from` reads. See `read_source_weights`."""
    path = Path(run)
    cell_name = re.fullmatch(r"cell-(\d+)", path.name) if path.parent.name == "jobs" else None
    manifest = (directory := RunDirectory(path.parents[1] if cell_name else path)).read_manifest()
    cell_id = int(cell_name[1]) if cell_name else None
    return directory, manifest, select_cell(directory, manifest["cells"], cell_id, arguments)


def select_cell(
    directory: RunDirectory, cells: list[dict[str, Any]], cell_id: int | None, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The cell `cell_id`; without one, the cell that agrees with `arguments` wherever the cells' models differ."""
    by_id = {cell["id"]: cell for cell in cells}
    models = {index: trees.flatten_tree(cell["settings"]["model"]) for index, cell in by_id.items()}
    given = trees.flatten_tree(json.loads(json.dumps(arguments, default=str)))  # as a manifest would store them
    keys = [key for key in given if len({repr(model.get(key)) for model in models.values()}) > 1]
    if cell_id is None:
        matches = [index for index, model in models.items() if all(model.get(key) == given[key] for key in keys)]
    else:
        matches = [index for index in by_id if index == cell_id]
    if len(matches) == 1:
        return by_id[matches[0]]
    choices = [
        f"{directory.get_job_path(by_id[index], range(1)).parent} "
        f"({', '.join(f'{key}={value}' for key, value in by_id[index]['labels'].items())})"
        for index in matches or by_id
    ]
    cause = f"has {len(matches)} cells that match this model" if cell_id is None else f"has no cell-{cell_id}"
    raise RecipeError(f"{directory.path} {cause}. Name one of: {join_truncated(choices, MAX_LISTED_CELLS)}.")
