"""`metacog.load`: one trained network of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metacog import randomness
from metacog.config.classes import Slot
from metacog.config.imports import import_from_working_directory
from metacog.config.object_spec import resolve_slot
from metacog.errors import RecipeError, suggest_choice
from metacog.lesion import resolve_lesion
from metacog.storage.run_directory import RunDirectory, get_seeds
from metacog.storage.weights import read_cohort_weights
from metacog.task import Task

from .job import get_constructor_arguments


def select_cells(manifest: dict[str, Any], labels: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The items of the manifest's `cells` that have all of `labels`."""
    if not isinstance(labels, Mapping):
        raise RecipeError(f"cell: {labels!r:.80} must map swept keys to values, as in {{model.setting: 6}}.")
    return [stored for stored in manifest["cells"] if dict(labels).items() <= stored["labels"].items()]


def load(run: str | Path, seed: int | None = None, cell: Mapping[str, Any] | None = None) -> Task:
    """One trained network, as an ordinary module in evaluation mode. No code in the run directory is executed.

    Args:
        run: A run directory. That of a test gives the network with its test conditions and lesion.
        seed: By default the run's first.
        cell: In a sweep, the values that select one cell, such as `{"model.setting": 6}`.

    Raises:
        RecipeError: If the run has no such seed or cell, or has not finished training it.

    Example:
        >>> import metacog
        >>> results = metacog.run("agl_low", {"seeds": 2, "cohort": 2, "model.setting": 1}, quiet=True)
        >>> load(results.path, seed=1).training
        False
    """
    directory = RunDirectory(run)
    manifest, labels = directory.read_manifest(), cell or {}
    seeds = get_seeds(manifest)
    seed = seeds[0] if seed is None else seed
    if seed not in seeds:
        raise RecipeError(f"seed: {directory.path} has seeds {seeds[0]} to {seeds[-1]}, not {seed!r}.")
    matches = select_cells(manifest, labels)
    if len(matches) != 1:
        choices = [stored["labels"] for stored in matches or manifest["cells"]]
        raise RecipeError(
            f"cell: {labels} matches {len(matches)} cells, and must match one. {suggest_choice(labels, choices)}"
        )
    (weights,) = read_cohort_weights(directory, matches[0], [int(seed)])
    with randomness.use_seed(0), import_from_working_directory([directory.path]):
        model = resolve_slot(Slot(Task), matches[0]["settings"]["model"], "model")
        task: Task = model.build()
    task.constructor_arguments = get_constructor_arguments(model)
    task.init_from = None  # or a further fit would replace the trained weights
    task.load_state_dict(weights)
    if (lesion := resolve_lesion(matches[0]["settings"].get("lesion"))) and lesion.is_active:
        lesion.attach_hook(task, [int(seed)])
    return task.eval()
