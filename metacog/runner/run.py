"""`metacog.run`. This module is light, so that the fork server can start before torch is imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metacog.processes import start_fork_server

if TYPE_CHECKING:
    from metacog.storage.results import Results


def run(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    workers: int | None = None,
    quiet: bool = False,
    slurm: str | Mapping[str, Any] | None = None,
) -> "Results":
    """Train and test what a recipe describes, or finish the jobs that `output` lacks.

    Args:
        recipe: A path, or a shipped recipe's name.
        overrides: Values by dotted key, as on the command line. A class may stand for its path.
        output: The run directory; by default a new one under `runs/`.
        workers: How many processes train; by default as many as the usable cores and the free memory allow.
        quiet: Print no progress and no tables.
        slurm: Run the jobs as a SLURM array: a partition, or sbatch's options by name.

    Raises:
        RecipeError: For a mistake in the recipe or the options, before anything is written.
        RunError: If jobs failed, once the others have finished.

    Example:
        >>> results = run("agl_low", {"seeds": 2, "cohort": 2, "model.setting": 1}, quiet=True)
        >>> results.cells[0].metrics["accuracy"].shape
        (2,)
    """
    if slurm is None:
        start_fork_server()
    from .study import run_study

    return run_study(recipe, overrides or {}, output, workers, quiet, slurm)
