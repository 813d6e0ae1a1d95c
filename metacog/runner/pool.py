"""Distributing jobs among worker processes."""

import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from multiprocessing.connection import wait
from pathlib import Path

from joblib import cpu_count  # unlike os.process_cpu_count, it respects a container's quota

from metacog.errors import RecipeError
from metacog.processes import ChildProcess
from metacog.processes.inheritance import serialize

from .job import Job, ProgressHandler
from .worker import Failure, serve_jobs

MAX_WORKERS, MAX_WORKERS_PER_GPU = 256, 9
STOP_TIMEOUT_SECONDS = 10.0

Failures = list[tuple[Job, Failure]]


class Pool:
    """Runs jobs in workers on this machine. Subclasses run them elsewhere.

    Args:
        workers: The largest number of workers; by default as many as the usable cores and the free memory allow.
    """

    is_local = True
    """Whether jobs use this machine's memory and devices."""

    def __init__(self, workers: int | None) -> None:
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
            raise RecipeError(f"workers: {workers!r} is not valid: it should be from 1 to {MAX_WORKERS}.")
        self.worker_count = workers

    def plan_workers(self, jobs: Sequence[Job]) -> tuple[str, int]:
        """The workers' device type, and their number."""
        options, rank_count = jobs[0].cell.trainer.build(), max(job.cell.rank_count for job in jobs)
        if options.accelerator == "cpu":
            core_count = max(1, cpu_count() // rank_count) if rank_count > 1 else options.devices or cpu_count()
            default_count = count_fitting_jobs([job.memory_share or 0 for job in jobs], core_count)
        elif rank_count > 1:  # each job takes all the GPUs
            default_count = 1
        else:  # while one worker builds or scores its cohort on the host, another uses the GPU
            gpu_count = options.devices or 1
            limit = min(MAX_WORKERS_PER_GPU, cpu_count() // gpu_count)
            default_count = gpu_count * count_fitting_jobs([job.memory_share or 1 for job in jobs], limit)
        return options.accelerator, min(self.worker_count or default_count, len(jobs))

    def run_jobs(self, jobs: Sequence[Job], directory: Path, report_progress: ProgressHandler) -> Failures:
        """Run `jobs`, which write to `directory`. `report_progress` gets the fractional number that are done."""
        return run_in_workers(jobs, self.plan_workers(jobs)[1], report_progress)


def count_fitting_jobs(memory_shares: list[float], limit: int) -> int:
    """How many jobs, from 1 to `limit`, fit in one device's memory even if the largest ones run together."""
    return max(1, sum(total <= 1 for total in accumulate(sorted(memory_shares, reverse=True)[:limit])))


class Worker(ChildProcess):
    """A process that runs `serve_jobs`, starting with `job`."""

    def __init__(self, index: int, job: Job) -> None:
        super().__init__(serve_jobs, index)
        self.index = index
        self.assign_job(job)

    def assign_job(self, job: Job | None) -> None:
        """None makes the worker exit."""
        self.job, self.progress = job, 0.0
        with suppress(OSError):  # a dead worker is detected by `receive_message`
            self.connection.send_bytes(serialize(job) if job else b"")

    def receive_message(self) -> float | Failure | None:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return Failure(f"its worker {self.describe_exit_status()}")


def run_in_workers(jobs: Sequence[Job], worker_count: int, report_progress: ProgressHandler) -> Failures:
    """Run every job. A failure stops no other job, unless the disk is full."""
    pending, failures, finished_count = deque(jobs), [], 0
    workers: list[Worker] = []
    try:
        workers.extend(Worker(index, pending.popleft()) for index in range(min(worker_count, len(jobs))))
        while busy := {worker.connection: worker for worker in workers if worker.job}:
            ready = wait(list(busy), timeout=0.5)
            for worker in [worker for connection, worker in busy.items() if connection in ready]:
                message = worker.receive_message()
                if isinstance(message, float):
                    worker.progress = message
                    continue
                finished_count += 1
                if message and worker.job:
                    failures.append((worker.job, message))
                    if message.is_disk_full:
                        return failures
                    if "CUDA" in message.cause:  # the process can never use its GPU again
                        worker.kill()
                if pending and not worker.is_alive():
                    workers[worker.index] = Worker(worker.index, pending.popleft())
                else:
                    worker.assign_job(pending.popleft() if pending else None)
            report_progress(finished_count + sum(worker.progress for worker in workers))
        return failures
    finally:
        stop_workers(workers)


def stop_workers(workers: list[Worker]) -> None:
    """Busy workers get `STOP_TIMEOUT_SECONDS` to save a checkpoint. A second Ctrl-C kills them at once."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    try:
        for worker in workers:
            if worker.job:
                worker.send_signal(signal.SIGTERM)
        for worker in workers:
            worker.wait_for_exit(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()
            worker.connection.close()
