"""From a recipe to a finished run directory."""

import shlex
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from metacog.config import files
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.errors import RunError
from metacog.report.notes import describe_environment_changes
from metacog.report.publish import write_report
from metacog.storage.files import CorruptFileError, load_tensors, write_file
from metacog.storage.results import Results
from metacog.storage.run_directory import RunDirectory, create_run_directory, list_cohorts

from .extension import Manifest, extend_manifest, has_results, supersede_padded_jobs
from .job import Job
from .manifest import RunPlan, describe_invocation, plan_run
from .metric_names import check_metric_names
from .pool import Failures, Pool
from .slurm import SlurmPool, is_array_queued, wait_for_array
from .torchrun import TorchrunPool, is_under_torchrun


def run_study(
    recipe: str | Path,
    overrides: Mapping[str, Any],
    output: str | Path | None,
    workers: int | None,
    quiet: bool,
    slurm: str | Mapping[str, Any] | None,
) -> Results:
    """The implementation of `metacog.run`: choose where the jobs run, and complete the run directory."""
    name, output = get_run_name(recipe), None if output is None else Path(output).expanduser()
    if slurm is not None or not is_under_torchrun():
        pool = Pool(workers) if slurm is None else SlurmPool(workers, slurm)
        plan = plan_run(Recipe(read_config(recipe, overrides)), output, pool.is_local, workers)
        return complete_run(name, plan, output, pool, quiet)
    ranks = TorchrunPool(workers)
    ranks.join_process_group(resolved := Recipe(read_config(recipe, ranks.add_device_count(overrides))))
    if ranks.rank.index:
        return Results(ranks.run_other_rank())
    results = complete_run(name, plan_run(resolved, output, ranks.is_local), output, ranks, quiet)
    ranks.broadcast_jobs(results.path)
    return results


def get_run_name(recipe: str | Path) -> str:
    path = files.find_recipe(recipe)
    return path.resolve().parent.name if path.stem == "recipe" else path.stem


def complete_run(name: str, plan: RunPlan, output: Path | None, pool: Pool, quiet: bool) -> Results:
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
    manifest = plan.build_manifest(name)
    directory = RunDirectory(create_run_directory(name) if output is None else output)
    directory.check_writable()
    has_results(directory)  # refuses before the lock file is created
    with directory.acquire_lock():
        if (is_queued := is_array_queued(directory.path)) or has_results(directory):
            manifest = extend_manifest(previous := directory.read_manifest(), manifest, directory)
            if is_queued:
                console.print(f"Waiting for the SLURM array that is still writing to {directory.path}")
                wait_for_array(directory.path)
            supersede_padded_jobs(previous, manifest, directory)
        for notice in plan.notices:
            console.print(notice)
        directory.write_manifest(manifest)
        write_file(directory.path / "recipe.yaml", files.dump_yaml(plan.recipe.to_tree()))
        try:
            jobs = list_missing_jobs(plan, manifest, directory, console)
            failures = train_jobs(jobs, manifest, directory, pool, console) if jobs else []
        except (KeyboardInterrupt, SystemExit):
            console.print(f"Stopped. {describe_resumption(directory)}")
            raise
        if disk_failures := [(job, failure) for job, failure in failures if failure.is_disk_full]:
            raise RunError(describe_failures(disk_failures[:1], directory))
        results = Results(directory.path)
        if results.cells:
            write_report({manifest["name"]: results}, directory.path, Console(quiet=quiet))
    if failures:
        raise RunError(describe_failures(failures, directory))
    metric_names = {name for cell in results.cells for name in cell.metrics}
    check_metric_names(plan.unknown_metrics, metric_names, f" The jobs are kept in {directory.path}.")
    return results


def list_missing_jobs(plan: RunPlan, manifest: Manifest, directory: RunDirectory, console: Console) -> list[Job]:
    """The cells' jobs are interleaved, so that the throughput so far predicts the time remaining."""
    by_cell, seeds = {}, plan.recipe.header.seeds
    cells = zip(plan.recipe.cells, plan.fingerprints, manifest["cells"], strict=True)
    for cell_index, (cell, code, stored) in enumerate(cells):
        by_cell[stored["id"]] = [
            plan.job_class(
                cell,
                cohort,
                directory.get_job_path(stored, cohort).absolute(),
                stored["data"],
                code,
                source_seeds=[seeds[0] if seed in stored["seeds_without_source"] else seed for seed in cohort],
                memory_share=plan.memory_shares.get(cell_index),
            )
            for cohort in list_cohorts(seeds, stored["settings"]["cohort"])
        ]
    positions = [(index / len(jobs), job) for jobs in by_cell.values() for index, job in enumerate(jobs)]
    jobs = [job for _, job in sorted(positions, key=lambda pair: pair[0])]
    for path in (path for job in jobs for path in (job.path, job.checkpoint_path) if path.exists()):
        try:
            load_tensors(path)
        except CorruptFileError as error:
            console.print(f"{error}, so that job starts again. The others are kept.")
            path.replace(path.with_name(f"{path.name}.damaged"))
    return [job for job in jobs if not job.path.exists()]


def train_jobs(jobs: list[Job], manifest: Manifest, directory: RunDirectory, pool: Pool, console: Console) -> Failures:
    device, worker_count = pool.plan_workers(jobs)
    invocation, start_time = describe_invocation(device, worker_count), time.monotonic()
    for note in describe_environment_changes([*manifest["invocations"][-1:], invocation]):
        Console(stderr=True, markup=False, highlight=False, soft_wrap=True).print(note)  # even if quiet
    manifest["invocations"].append(invocation)
    directory.write_manifest(manifest)
    console.print(f"{jobs[0].activity} {len(jobs)} job(s) on {worker_count} {device} worker(s), into {directory.path}")
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("left"), TimeRemainingColumn())
    with Progress(
        *columns,
        console=console,
        speed_estimate_period=600,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        row = bar.add_task("", total=len(jobs))
        failures = pool.run_jobs(jobs, directory.path, lambda done: bar.update(row, completed=done, refresh=True))
    if not any(failure.is_disk_full for _, failure in failures):
        invocation["seconds"] = round(time.monotonic() - start_time, 1)
        directory.write_manifest(manifest)
    return failures


def describe_resumption(directory: RunDirectory) -> str:
    path = str(directory.path)
    return f"To resume, repeat the command with --output {shlex.quote('./' * path.startswith('-') + path)}"


def describe_failures(failures: Failures, directory: RunDirectory) -> str:
    by_cause = defaultdict(list)
    for job, failure in failures:
        by_cause[failure.cause].append(job)
    lines = [f"{len(failures)} job(s) failed."]
    for cause, (job, *others) in list(by_cause.items())[:5]:
        lines.append(f"  {job}{f' and {len(others)} more' if others else ''}: {cause}")
        if job.error_log_path.exists():
            lines.append(f"    Traceback: {job.error_log_path}")
    return "\n".join([*lines, f"Finished jobs are kept. {describe_resumption(directory)}"])
