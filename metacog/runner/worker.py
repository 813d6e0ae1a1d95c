"""The process that runs jobs, one after another."""

import errno
import gc
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from metacog.callbacks.checkpoint import JobInterrupted
from metacog.errors import RunError
from metacog.processes.inheritance import deserialize
from metacog.storage.files import write_file

from .job import Job


@dataclass(frozen=True)
class Failure:
    """Why a job did not finish."""

    cause: str
    is_disk_full: bool = False


def serve_jobs(connection: Connection, worker_index: int) -> None:
    """Respond to each job with its progress, as fractions, and then with None or a `Failure`."""
    verified_modules: set[str] = set()  # already imported, so that later edits have no effect
    with suppress(JobInterrupted, EOFError):
        while message := connection.recv_bytes():
            job: Job = deserialize(message)
            try:
                if module := job.code.find_edited_module(job.code.files.keys() - verified_modules):
                    raise RunError(f"the code of {module} has changed since it was queued.")
                verified_modules.update(job.code.files)
                job.run_first_rank(worker_index, connection.send)
                connection.send(None)
            except Exception as error:
                connection.send(record_failure(error, job))
            gc.collect()  # a Trainer and its task refer to each other
            with suppress(RuntimeError):  # after a CUDA error, the pool replaces this worker
                torch.cuda.empty_cache()  # other workers share the GPU


def record_failure(error: Exception, job: Job) -> Failure:
    """Write the traceback beside the job's file, unless the disk is full."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure(str(error), is_disk_full=True)
    with suppress(OSError):
        write_file(job.error_log_path, "".join(traceback.format_exception(error)))
    return Failure(f"{type(error).__name__}: {error}")
