"""Testing a run's stored weights under other conditions, without training."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metacog.processes import start_fork_server

if TYPE_CHECKING:
    from metacog.storage.results import Results


def evaluate_run(
    run: str | Path,
    overrides: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    workers: int | None = None,
    quiet: bool = False,
    cell: Mapping[str, Any] | None = None,
) -> "Results":
    """Test the networks of `run` again, or finish the jobs that `output` lacks. `run` is only read.

    Args:
        run: A run directory, or the recipe.yaml of an earlier test.
        overrides: Values by dotted key: test conditions, `lesion`, a `sweep` of either, `seed` and `seeds`.
        output: The new run directory; by default one under `runs/`.
        workers: How many processes test; by default one for each GPU or usable core.
        quiet: Print no progress and no tables.
        cell: If `run` is a sweep, the values that select cells, such as `{"model.setting": 6}`. By default all.

    Raises:
        RecipeError: If an override needs retraining or has no effect on the test, before anything is written.
        RunError: If jobs failed, once the others have finished.

    Example:
        >>> import metacog
        >>> trained = metacog.run("agl_low", {"seeds": 2, "cohort": 2, "model.setting": 1}, quiet=True)
        >>> overrides = {"lesion": "first_order.encoder", "sweep": {"lesion.silence": [0, 0.5]}}
        >>> intact, lesioned = evaluate_run(trained.path, overrides, quiet=True).cells
        >>> intact.metrics["accuracy"] == trained.cells[0].metrics["accuracy"]
        array([ True,  True])
    """
    start_fork_server()  # before torch is imported
    from .study import run_evaluation

    return run_evaluation(run, overrides or {}, output, workers, quiet, cell or {})
