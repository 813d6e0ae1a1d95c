"""How many seeds a job takes on a GPU, and how many jobs fit in memory at once."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection

import psutil
import torch

from metacog.cohort_module import CohortModule
from metacog.config.sweep import MAX_COHORT_SIZE
from metacog.errors import RecipeError
from metacog.processes import ChildProcess
from metacog.task import Task

USABLE_FRACTION = 0.8
WORKER_BYTES = 2**30  # a CUDA context and its libraries, on the GPU and again on the host
DEFAULT_ACTIVATION_BYTES = 2**26  # for each seed of a task whose step cannot be measured
HOST_COPY_COUNT = 2  # of a cohort's state, while it is stacked or a checkpoint is written
JOB_OVERHEAD_SEEDS = 25  # a job's fixed cost, as the number of seeds that take as long


def send_free_bytes(connection: Connection, gpu_count: int) -> None:
    try:
        connection.send(min(torch.cuda.mem_get_info(index)[0] for index in range(gpu_count)))
    except RuntimeError as error:
        connection.send(str(error))


def measure_free_gpu_bytes(gpu_count: int) -> int:
    """The free memory of the fullest GPU. A child process measures it, since a CUDA context cannot be closed."""
    child, result = ChildProcess(send_free_bytes, gpu_count), "the process that opened it exited"
    with child.connection, suppress(EOFError):
        result = child.connection.recv()
    child.kill()
    if isinstance(result, str):
        raise RecipeError(f"trainer.accelerator: cannot use the GPU: {result}")
    return result


def declares_cohorts(task: Task) -> bool:
    """Whether the task's class sets `cohort` above 1 or `supports_vmap` itself. By default vmap is only permitted."""
    owner = next(cls for cls in type(task).__mro__ if "supports_vmap" in vars(cls))
    return task.can_stack and not task.steps_on_host and (task.cohort > 1 or owner is not CohortModule)


def measure_activation_bytes(task: Task) -> int:
    """An allowance for one seed's temporary tensors, from what `losses` saves for backward on the meta device."""
    sizes = []
    if task.automatic_optimization:
        with (
            suppress(Exception),  # the task may need its Trainer, or read a tensor's values
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: sizes.append(tensor.nbytes), lambda _: torch.empty(0)
            ),
        ):
            deepcopy(task).to("meta").train().losses()
            return 3 * sum(sizes) + task.estimate_memory()
    return DEFAULT_ACTIVATION_BYTES


def split_seeds(seeds: range, max_size: int, cell_count: int, gpu_count: int) -> int:
    """The cohort size up to `max_size` with which the GPUs finish soonest, counting the seeds that pad a cohort.

    Example:
        >>> split_seeds(range(450), max_size=400, cell_count=1, gpu_count=1)
        225
    """

    def estimate_duration(size: int) -> int:
        job_count = cell_count * ((seeds.stop - 1) // size - seeds.start // size + 1)
        return -(-job_count // gpu_count) * (size + JOB_OVERHEAD_SEEDS)

    return min(range(1, min(max_size, MAX_COHORT_SIZE) + 1), key=estimate_duration)


@dataclass
class GpuBudget:
    """The memory that the jobs on one of `gpu_count` GPUs may use, there and on the host."""

    gpu_count: int

    @cached_property
    def free_bytes(self) -> tuple[int, int]:
        return measure_free_gpu_bytes(self.gpu_count), psutil.virtual_memory().available // self.gpu_count

    def compute_shares(self, task: Task) -> tuple[float, float]:
        """The fractions of the budget that a worker takes by itself, and for each seed of `task`."""
        (gpu_bytes, host_bytes), state_bytes = self.free_bytes, task.estimate_memory()
        seed_share = max(
            (state_bytes + measure_activation_bytes(task)) / gpu_bytes, HOST_COPY_COUNT * state_bytes / host_bytes
        )
        return WORKER_BYTES / min(self.free_bytes) / USABLE_FRACTION, seed_share / USABLE_FRACTION

    def check_job(self, task: Task, cohort_size: int) -> None:
        """Raise RecipeError if even the task's own lower bound exceeds the GPU's free memory."""
        if (required := cohort_size * task.estimate_memory()) > (free := self.free_bytes[0]):
            raise RecipeError(
                f"model: a job of {cohort_size} seed(s) needs at least {required / 2**30:,.1f} GiB, and the GPU has "
                f"{free / 2**30:.1f} free. {task.memory_advice}"
            )
