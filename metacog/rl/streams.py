"""Random numbers that are drawn before a step, so that the step itself is a pure function of tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class RandomStreams:
    """A generator for each seed. A seed's draws are the same on any device and in any cohort.

    Args:
        generators: One for each seed.
        device: Receives the draws.

    Example:
        >>> RandomStreams(map(np.random.default_rng, range(3)), torch.device("cpu")).draw_uniforms(5, 2).shape
        torch.Size([3, 5, 2])
    """

    def __init__(self, generators: Iterable[np.random.Generator], device: torch.device) -> None:
        self.generators, self.device = list(generators), device

    def __len__(self) -> int:
        return len(self.generators)

    def draw_uniforms(self, *shape: int) -> Tensor:
        """Shape `(seed_count, *shape)`, in [0, 1). The copy to a GPU does not wait for its queued work."""
        is_cuda = self.device.type == "cuda"
        uniforms = torch.empty(len(self), *shape, device="cpu", pin_memory=is_cuda)
        for generator, row in zip(self.generators, uniforms.numpy(), strict=True):
            generator.random(dtype=np.float32, out=row)
        return uniforms.to(self.device, non_blocking=is_cuda)

    def state_dict(self) -> list[Any]:
        return [generator.bit_generator.state for generator in self.generators]

    def load_state_dict(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.bit_generator.state = state


def to_indices(uniforms: Tensor, count: Tensor | int) -> Tensor:
    """Uniform integers from 0 to `count`, exclusive. A float32 product could round up to `count`."""
    return (uniforms.double() * count).long()


def to_weighted_indices(uniforms: Tensor, weights: Tensor) -> Tensor:
    """Indices into the last dimension of `weights`, in proportion to them. The other dimensions of both are equal."""
    totals = weights.double().cumsum(-1)
    return torch.searchsorted(totals, (uniforms * totals[..., -1:]).contiguous(), right=True)
