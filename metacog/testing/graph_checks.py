"""Whether a step could be a CUDA graph, decided on the meta device, which has shapes and devices but no values.

A step that cannot be captured is legal, since it runs eagerly. So these checks are skipped, with the cause, and do not
fail.
"""

from collections.abc import Callable
from copy import deepcopy
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from metacog import cohort
from metacog.capture_check import find_capture_obstacle
from metacog.graph_step import compute_gradients
from metacog.task import Task

from .checks import ROW_COUNT
from .harnesses import Harness
from .task_harness import TaskHarness, create_trainer


def skip_unless_capturable(step: Callable[[], object], module: nn.Module) -> None:
    try:
        obstacle = find_capture_obstacle(step, "meta", module)
    except Exception as error:  # a host read, or a tensor left on the CPU, which would raise on a GPU too
        obstacle = f"on the meta device it raises {type(error).__name__}: {error}"
    if obstacle:
        raise SkipTest(f"It cannot be captured as a CUDA graph: {obstacle}")


def check_component_can_be_captured(harness: Harness) -> None:
    """The forward and backward passes of a cohort of two."""
    stacked = cohort.stack_members([harness.train(), deepcopy(harness)]).to("meta")
    x = torch.stack([harness.sample_input(ROW_COUNT)] * 2).to("meta")

    def run_passes() -> None:
        stacked.zero_grad()
        if (output := cohort.map_members(stacked, stacked, x)).requires_grad:
            output.sum().backward()

    skip_unless_capturable(run_passes, stacked)


def check_step_can_be_captured(harness: TaskHarness) -> None:
    """The passes of the first step, in a cohort of two if the task's `cohort` is above 1."""
    task = harness.build_task()
    if not task.automatic_optimization:
        raise SkipTest(f"{type(task).__name__} makes its own updates. Check them with find_capture_obstacle.")
    if task.cohort > 1 and task.can_stack:
        task = task.stack([task, harness.build_task(1)])
    with create_trainer() as task.trainer:
        name, compute_losses = "losses", task.losses
        if task.seed_count == 1 and type(task).losses is Task.losses:
            batch = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), task.sample_batch())
            name, compute_losses = "compute_losses", lambda: task.compute_losses(batch)
        task.train().to("meta")
        skip_unless_capturable(lambda: compute_gradients(task, compute_losses, name, task.get_graph_key()), task)
