"""From a source run and overrides to a finished run directory, through the runner."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from metacog.config.imports import import_from_working_directory
from metacog.config.resolved import resolve_cells
from metacog.errors import RecipeError
from metacog.runner.fingerprint import compute_hash, fingerprint_cell
from metacog.runner.initial_weights import hash_inputs
from metacog.runner.job import build_unseeded_task
from metacog.runner.manifest import RunPlan, describe_cell
from metacog.runner.pool import Pool
from metacog.runner.study import complete_run
from metacog.runner.validation import check_host_memory
from metacog.storage.results import Results
from metacog.storage.run_directory import RunDirectory
from metacog.storage.weights import read_cohort_weights
from metacog.task import Task

from .effects import check_effects
from .job import EvaluationJob
from .recipe import EvaluationCell, EvaluationRecipe, SourceCell, read_request


def run_evaluation(
    run: str | Path,
    overrides: Mapping[str, Any],
    output: str | Path | None,
    workers: int | None,
    quiet: bool,
    labels: Mapping[str, Any],
) -> Results:
    """The implementation of `metacog.evaluate_run`."""
    pool, (source, config, labels) = Pool(workers), read_request(run, overrides, labels)
    if output is not None:
        if (output := Path(output).expanduser()).resolve().is_relative_to(source.path.resolve()):
            raise RecipeError(f"output: {output} is in the source run, which is only read. Use another --output.")
        RunDirectory(output).check_writable()
    with import_from_working_directory([source.path]):
        recipe = EvaluationRecipe(source, config, labels)
        plan = plan_evaluation(recipe)
        check_effects(recipe.cells, recipe.header.seeds, pool)
        return complete_run(f"{source.path.resolve().name}-test", plan, output, pool, quiet)


def plan_evaluation(recipe: EvaluationRecipe) -> RunPlan:
    """Build each cell once with its weights. Cohorts are the source's, since their seeds share a stream of draws."""
    plan, sources = RunPlan(recipe, job_class=EvaluationJob), {cell.source.stored["id"]: cell for cell in recipe.cells}
    trained_memory = {index: check_source(cell.source) for index, cell in sources.items()}
    lesions = [cell.lesion for cell in recipe.cells if cell.lesion]
    if lesions and "lesion" in recipe.config.settings and not any(lesion.is_active for lesion in lesions):
        raise RecipeError("lesion: has no effect unless lesion.silence or lesion.noise is above 0.")
    for cell in recipe.cells:
        (task, options), stored = build_unseeded_task(cell), cell.source.stored
        options.require_devices(options.devices or 1)
        if task.estimate_memory() > trained_memory[stored["id"]]:  # otherwise the estimate is of training alone
            check_host_memory(task, stored["settings"]["cohort"])
        plan.fingerprints.append(fingerprint := fingerprint_cell(cell))
        task.init_from = None  # its run may be gone, and is not needed
        described = describe_cell(cell, task, recipe, stored["settings"]["cohort"])
        plan.cells.append(
            described
            | {
                "algorithm": compute_hash([described["algorithm"], stored["algorithm"], cell.lesion]),
                "code": fingerprint.hashes,
                "seeds_without_source": stored.get("seeds_without_source", []),
            }
        )
        check_weights(cell, task, recipe.header.seeds[0])
    return plan


def check_source(source: SourceCell) -> int:
    """Refuse a source whose data have changed, since the test could then overlap training. Returns its memory."""
    data, memory = source.stored.get("data"), 0
    with suppress(RecipeError):  # a file that is gone may be replaced by an override
        task, _ = build_unseeded_task(*resolve_cells(source.settings, {}))
        memory = task.estimate_memory()
        task.init_from = None if "source" in source.stored["settings"] else task.init_from
        data = data and hash_inputs(task)
    if data != source.stored.get("data"):
        raise RecipeError(
            f"{source.directory.path}: its data, or weights that it reads, have changed since it was run."
        )
    return memory


def check_weights(cell: EvaluationCell, task: Task, seed: int) -> None:
    """Refuse a cell that the stored weights do not fit, or that lacks its lesion's layer."""
    (weights,) = read_cohort_weights(cell.source.directory, cell.source.stored, [seed])
    try:
        task.load_state_dict(weights)
    except RuntimeError as error:
        keys = ", ".join(key for key in cell.changed_keys if key.startswith("model")) or "model"
        cause = " ".join(str(error).splitlines()[1:2]).strip() or str(error)
        raise RecipeError(f"{keys}: the stored weights do not fit, so this needs retraining: {cause:.200}") from None
    if cell.lesion:
        cell.lesion.find_layer(task)
