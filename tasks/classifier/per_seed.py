"""Calling code that needs ordinary tensors, such as a dataset or a store, from inside a cohort's `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class PerSeedCall(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(function(0, *tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Any:
        seeds = zip(*(tensor.movedim(dim, 0) for tensor, dim in zip(tensors, in_dims[1:], strict=True)), strict=True)
        return tuple(map(torch.stack, zip(*(function(i, *seed) for i, seed in enumerate(seeds)), strict=True))), 0


def call_per_seed(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """`function(seed_index, *tensors)`. Under vmap it is called for each seed in turn, and its results are stacked."""
    is_mapped = torch._C._are_functorch_transforms_active()
    return PerSeedCall.apply(function, *tensors) if is_mapped else function(0, *tensors)
