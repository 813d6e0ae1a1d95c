"""Running jobs as a SLURM array, through submitit. The nodes and this command share the run directory."""

import hashlib
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from metacog.errors import RecipeError, RunError
from metacog.processes import start_fork_server
from metacog.processes.inheritance import (
    deserialize,
    export_environments,
    get_import_path,
    register_environments,
    serialize,
)

from .job import Job, ProgressHandler
from .pool import MAX_WORKERS, Failures, Pool, run_in_workers
from .worker import Failure

LOG_DIRECTORY = "slurm"
DEFAULT_OPTIONS = {"time": 60, "requeue": True, "ntasks": 1}  # `gpus-per-task` is valid only with `ntasks`
RESERVED_OPTIONS = ("array", "error", "job-name", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "wrap")
MAX_TIMEOUT_COUNT = 200
MAX_POLL_INTERVAL_SECONDS = 30.0
SQUEUE_TIMEOUT_SECONDS = 600.0


class SlurmArrayTask(submitit.helpers.Checkpointable):
    """One task of the array. When requeued, it skips its finished jobs and resumes the next from its checkpoint."""

    def __init__(self, jobs: Sequence[Job], environments: list[bytes]) -> None:
        self.jobs, self.environments = serialize(jobs), environments
        self.import_path = get_import_path()

    def __call__(self) -> dict[Path, Failure]:
        signal.signal(signal.SIGTERM, exit_on_signal)  # submitit would ignore it, and save nothing before SIGKILL
        start_fork_server()
        sys.path[:] = self.import_path
        register_environments(self.environments)
        missing = [job for job in deserialize(self.jobs) if not job.path.exists()]
        return {job.path: failure for job, failure in run_in_workers(missing, 1, lambda _: None)}

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requeuing sends one, which would interrupt the saving
        return super().checkpoint()


def exit_on_signal(number: int, _: Any) -> None:
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def parse_options(options: str | Mapping[str, Any]) -> dict[str, Any]:
    """sbatch's long options by name, with the defaults. Each becomes one line of the batch script."""
    if not isinstance(options, str | Mapping):
        raise RecipeError("slurm: must be a partition, or sbatch's options as in '{partition: short, mem: 4G}'.")
    given = {"partition": options} if isinstance(options, str) else options
    given = {str(name).replace("_", "-"): value for name, value in given.items()}
    for name, value in given.items():
        if name in RESERVED_OPTIONS:
            raise RecipeError(f"slurm: {name} is set by metacog. --workers gives the size of the array.")
        if value is False or not isinstance(value, str | int):
            raise RecipeError(f"slurm: {name} must be a string or an integer, or `true` for a flag.")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            raise RecipeError(f"slurm: {name!r} is not the name of one of sbatch's long options.")
        if not str(value).isprintable():
            raise RecipeError(f"slurm: {name} must be one line without control characters, got {value!r}.")
    return DEFAULT_OPTIONS | given


class SlurmPool(Pool):
    """Runs jobs as one SLURM array.

    Args:
        workers: The largest number of tasks in the array.
        options: A partition, or sbatch's long options by name.
    """

    is_local = False

    def __init__(self, workers: int | None, options: str | Mapping[str, Any]) -> None:
        super().__init__(workers)
        self.options = parse_options(options)
        if not shutil.which("sbatch"):
            raise RecipeError("slurm: there is no sbatch here. Run this on the cluster's login node.")
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in self.options.items()]
        dry_run = subprocess.run(["sbatch", "--test-only", "--wrap=true", *flags], capture_output=True, text=True)
        if dry_run.returncode:
            raise RecipeError(f"slurm: {' '.join(dry_run.stderr.splitlines()[:2])}")

    def plan_workers(self, jobs: Sequence[Job]) -> tuple[str, int]:
        return "SLURM", min(self.worker_count or MAX_WORKERS, len(jobs))

    def run_jobs(self, jobs: Sequence[Job], directory: Path, report_progress: ProgressHandler) -> Failures:
        _, task_count = self.plan_workers(jobs)
        partitions, paths = [jobs[first::task_count] for first in range(task_count)], {job.path for job in jobs}
        # submitit unpickles files with predictable names, so each array gets a directory that did not exist before.
        log_directory = directory / LOG_DIRECTORY / f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:12]}"
        if not str(log_directory.absolute()).isprintable():
            raise RecipeError(f"output: a batch script cannot name {str(directory)!r}, which has control characters.")
        log_directory.mkdir(parents=True)
        python = f"{shlex.quote(sys.executable)} -P"
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUT_COUNT, python=python)
        executor.update_parameters(
            job_name=get_array_name(directory),
            cpus_per_task=max(job.cell.rank_count for job in jobs),
            stderr_to_stdout=True,
            additional_parameters={name.replace("-", "_"): value for name, value in self.options.items()},
        )
        environments = export_environments()
        try:
            tasks = executor.submit_array([SlurmArrayTask(partition, environments) for partition in partitions])
        except FailedJobError as error:
            raise RunError(f"SLURM refused the array: {error}") from None
        wait_for_array(directory, lambda: report_progress(len(paths & set(directory.absolute().glob("jobs/*/*.pt")))))
        failures, cancellation = [], Failure(f"SLURM ended it early; see {log_directory}")
        for task, partition in zip(tasks, partitions, strict=True):
            causes = task.result() if task.paths.result_pickle.exists() and not task.exception() else {}
            failures += [(job, causes.get(job.path, cancellation)) for job in partition if not job.path.exists()]
        return failures


def get_array_name(directory: Path) -> str:
    return f"metacog-{hashlib.sha256(bytes(directory.resolve())).hexdigest()[:10]}"


def query_queue(directory: Path) -> subprocess.CompletedProcess[str]:
    """Run squeue. submitit's own job states need SLURM's accounting to be enabled."""
    command = ["squeue", "--me", "--noheader", "--format=%i", f"--name={get_array_name(directory)}"]
    return subprocess.run(command, capture_output=True, text=True)


def is_array_queued(directory: Path) -> bool:
    """Whether an array may still write to `directory`. It outlives a command that is killed or loses its terminal."""
    if not ((directory / LOG_DIRECTORY).exists() and shutil.which("squeue")):
        return False
    return bool((queue := query_queue(directory)).stdout or queue.returncode)


def wait_for_array(directory: Path, on_poll: Callable[[], None] = lambda: None) -> None:
    """Wait until the array of `directory` has left the queue. A failed query is retried."""
    start_time = response_time = time.monotonic()
    try:
        while (queue := query_queue(directory)).stdout or queue.returncode:
            if not queue.returncode:
                response_time = time.monotonic()
            elif time.monotonic() - response_time > SQUEUE_TIMEOUT_SECONDS:
                raise RunError(f"{queue.stderr.strip()}\nThe array may still be running. Repeat the command later.")
            time.sleep(min(MAX_POLL_INTERVAL_SECONDS, 0.5 + (time.monotonic() - start_time) / 20))
            on_poll()
    except (KeyboardInterrupt, SystemExit):
        subprocess.run(["scancel", "--me", f"--name={get_array_name(directory)}"])
        raise
