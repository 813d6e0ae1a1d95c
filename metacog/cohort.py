"""Many seeds as one module, whose parameters and buffers have a leading dimension for the seed."""

import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

VMAP_ERROR_MARKERS = ("vmap", "batching rule", "functorch", "have storage")


class VmapError(RuntimeError):
    """A task or component does something that a cohort under `torch.func.vmap` cannot."""


def get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def are_different(first: Any, second: Any) -> bool:
    return first.shape != second.shape or bool(((first != second) & (first == first)).any())  # NaN equals NaN


def stack_members[Module: nn.Module](members: Sequence[Module]) -> Module:
    """Replace each tensor of the first member with the stack of all members' tensors, and return that member."""
    for (path, first), (_, second) in zip(*(member.named_modules() for member in members[:2]), strict=True):
        for name, value in vars(first).items():
            if isinstance(value, Tensor | np.ndarray) and are_different(value, getattr(second, name)):
                raise VmapError(
                    f"{f'{path}.{name}'.lstrip('.')} differs between seeds, and a cohort would share the first one's. "
                    "Make it an nn.Buffer, which is also saved."
                )
    member_tensors = [get_tensors(member) for member in members]
    for name, tensor in get_tensors(members[0]).items():
        tensor.data = torch.stack([tensors[name].data for tensors in member_tensors])
    return members[0]


def serialize_global_generators() -> bytes:
    """The states of Python's and NumPy's generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def forbid_global_rng() -> Iterator[None]:
    """vmap gives each member its own draws from torch's generator, and identical draws from any other."""
    before = serialize_global_generators()
    yield
    if serialize_global_generators() != before:
        raise VmapError(
            "Something draws from NumPy's or Python's generator, so a cohort's seeds would share its draws. "
            "Draw from torch's, or train them one at a time with --cohort 1."
        )


class FunctionModule(nn.Module):
    """Makes `function` the `forward` of `module`, since `functional_call` runs nothing else."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, partial(function)  # a module would be registered twice

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def map_members(cohort: nn.Module, function: Callable[..., Any], *inputs: Any, randomness: str = "different") -> Any:
    """Run `function`, written for one network, for every member at once, and stack the tensors that it returns.

    Each of `inputs` is a pytree of tensors with a leading seed dimension, of which `function` gets one member's slice.
    """
    wrapper = FunctionModule(cohort, function)
    buffers = dict(wrapper.named_buffers())

    def run_member(state: dict[str, Tensor], *member_inputs: Any) -> tuple[Any, dict[str, Tensor]]:
        before = dict(state)
        result = torch.func.functional_call(wrapper, state, member_inputs)
        return result, {name: state[name] for name in buffers if state[name] is not before[name]}

    try:
        result, reassigned = torch.func.vmap(run_member, randomness=randomness)(get_tensors(wrapper), *inputs)
    except RuntimeError as error:
        if not any(marker in str(error).lower() for marker in VMAP_ERROR_MARKERS):
            raise
        raise VmapError(
            "A component cannot run under torch.func.vmap, which trains a cohort's seeds together. "
            f"Train them one at a time with --cohort 1. PyTorch said: {error}"
        ) from error
    for name, value in reassigned.items():
        buffers[name].data = value.detach().contiguous()
    return result


def find_finite_seeds(tensors: Iterable[Tensor], seed_count: int, device: torch.device | str = "cpu") -> Tensor:
    """Shape `(seed_count,)`, on `device`: whether all of a seed's values in `tensors` are finite."""
    masks = [tensor.isfinite().reshape(seed_count, -1).all(1) for tensor in tensors if tensor.numel()]
    return torch.stack(masks).all(0).to(device) if masks else torch.ones(seed_count, dtype=torch.bool, device=device)


def view_by_seed(values: Tensor, tensor: Tensor) -> Tensor:
    """A view of `values`, one for each seed, that broadcasts against `tensor`. One seed has no seed dimension."""
    return values.view([-1] + [1] * (tensor.dim() - 1) if len(values) > 1 else [])


def clip_gradient_norms(parameters: Iterable[Tensor], seed_count: int, max_norm: float) -> None:
    """Clip each seed by its own norm; a shared norm would spread one seed's NaN to all."""
    if parameters := [parameter for parameter in parameters if parameter.grad is not None]:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        norms = torch.cat([gradient.reshape(seed_count, -1) for gradient in gradients], dim=1).norm(dim=1)
        scales = (max_norm / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(view_by_seed(scales, gradient))


def is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a seed's update is independent of the other seeds, as under SGD and the Adam family.

    A copy of `optimizer` takes a few steps on small tensors, twice, with different values for the first seed.
    """

    def train_second_seed(first_seed_scale: float) -> Tensor:
        start = torch.linspace(1, 2, 24, device=optimizer.param_groups[0]["params"][0].device).view(2, 3, 4)
        start[0] *= first_seed_scale
        weights = [nn.Parameter(start.clone()), nn.Parameter(start[:, 0].clone())]
        probe = object.__new__(type(optimizer))
        vars(probe).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        probe.param_groups = [optimizer.param_groups[0] | {"params": weights, "lr": 0.01}]
        probe.state = defaultdict(dict)
        for _ in range(3):
            for weight in weights:
                weight.grad = weight.detach().square()
            probe.step(lambda: 0.0)
        return torch.cat([weights[0][1] - start[1], weights[1][1:] - start[1, :1]]).detach()

    try:
        first, second = train_second_seed(1), train_second_seed(100)
    except (RuntimeError, ValueError):  # it accepts only matrices, or needs a real closure
        return False
    return bool(first.any()) and torch.equal(first, second)
