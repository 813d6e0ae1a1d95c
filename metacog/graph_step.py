"""A task's forward and backward passes as one CUDA graph.

Lightning then receives a loss whose gradients are already known. So any optimiser, gradient clipping, accumulation and
every callback work as they do without a graph.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .capture_check import active_trace, describe_attributes, report_obstacle
from .cohort import view_by_seed
from .cohort_module import CohortModule
from .components.layers import disable_autocast

Losses = dict[str, Tensor]

MIN_GRAPH_STEP_COUNT = 50  # tracing and capturing cost about as much as 20 eager steps


class KnownGradients(torch.autograd.Function):
    """Returns `seed_losses`, whose gradients with respect to `parameters` are `gradients`."""

    @staticmethod
    def forward(ctx: Any, seed_losses: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return seed_losses.clone()

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * view_by_seed(scales, gradient) for gradient in ctx.gradients)


class TrainerGuard:
    """A proxy that reports each use of a Trainer as an obstacle, since a graph would freeze its progress."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def __getattr__(self, name: str) -> Any:
        report_obstacle(f"it reads trainer.{name}, and the task does not define get_graph_key")
        return getattr(self.trainer, name)


@contextmanager
def guard_trainer(task: Any) -> Iterator[None]:
    trainer, task._trainer = task._trainer, task._trainer and TrainerGuard(task._trainer)
    try:
        yield
    finally:
        task._trainer = trainer


def sum_losses(losses: Losses) -> Tensor:
    """Each seed's total, from terms of the shape `(seed_count,)`."""
    return torch.stack(list(losses.values())).sum(0)


def compute_gradients(
    task: CohortModule, function: Callable[[], Losses], name: str, phase: Hashable
) -> tuple[Losses, dict[str, Tensor]]:
    """Each seed's terms of `function`, the task's method `name`, and their sum's gradients by parameter name."""

    def run_guarded() -> Losses:
        with guard_trainer(task) if phase is None and active_trace.get() else nullcontext():
            return function()

    losses = task.map_seeds(run_guarded, name)
    weights = {path: weight for path, weight in task.named_parameters() if weight.requires_grad}
    with disable_autocast(task.device):
        if task._trainer is not None and task.trainer.precision == "16-mixed":
            gradients: Any = list(map(task.compute_scaled_gradients(sum_losses(losses)).get, weights.values()))
        else:
            gradients = torch.autograd.grad(sum_losses(losses).sum(), list(weights.values()), allow_unused=True)
    return losses, {path: value for path, value in zip(weights, gradients, strict=True) if value is not None}


def compute_captured_losses(task: Any, batch: Any) -> tuple[Losses, Tensor]:
    """The loss terms of `batch`, and their differentiable sum. With `batch=None`, the graph draws its own batch."""
    leaves, structure = tree_flatten(() if batch is None else batch)
    phase = task.get_graph_key()

    def run_passes(*tensors: Tensor) -> tuple[Losses, dict[str, Tensor]]:
        if batch is None:
            return compute_gradients(task, task.losses, "losses", phase)
        inputs = tree_unflatten(tensors, structure)
        return compute_gradients(task, lambda: task.compute_losses(inputs), "compute_losses", phase)

    if (state := (phase, structure, describe_attributes(task))) != task._graph_state:  # as by a callback
        task.release_graphs("training_step")
        task._graph_state = state
    losses, gradients = task.run_captured("training_step", run_passes, *leaves)
    parameters = map(task.get_parameter, gradients)
    return losses, KnownGradients.apply(sum_losses(losses).detach(), list(gradients.values()), *parameters)
