"""Temporal context: a signal that changes from trial to trial, and so encodes when a memory was stored."""

import torch
from torch import Tensor, nn

from .arguments import Positive, Weight, Width, checked


class DriftingContext(nn.Module):
    """A biased random walk (Beukers, Norman & Cohen, 2019): cₜ = cₜ₋₁ + step × δₜ, with δ ~ N(1, noise²).

    Override `forward` for another drift.

    Args:
        dim: The context's width.
        noise: The standard deviation of δ.
        step: Scales each δ. The paper's text has 1, and its code 0.5.
        start: Scales the δ that is c₀, a step before the first trial. The paper's text has 0, and its code 1.

    Example:
        >>> DriftingContext(dim=1, noise=0, step=0.5, start=0)(episodes=1, trials=3).flatten()
        tensor([0.5000, 1.0000, 1.5000])
    """

    test_conditions: tuple[str, ...] = ("noise", "step", "start")

    @checked
    def __init__(self, dim: Width = 5, noise: Weight = 0.5, step: Positive = 0.5, start: Weight = 1.0) -> None:
        super().__init__()
        self.dim, self.noise, self.step, self.start = dim, noise, step, start

    def forward(self, episodes: int, trials: int) -> Tensor:
        """New contexts, with shape `(episodes, trials, dim)`."""
        return self.sample_walk(episodes, trials, self.dim)

    def sample_walk(self, episode_count: int, trial_count: int, width: int) -> Tensor:
        drifts = 1 + self.noise * torch.randn(episode_count, 1 + trial_count, width)
        return (drifts * torch.tensor([self.start] + [self.step] * trial_count)[:, None]).cumsum(1)[:, 1:]


class BoundedContext(DriftingContext):
    """The same walk in angles: each pair of dimensions rotates on a circle, so the context's norm is constant.

    The pairs rotate at relative speeds from 1 down to `slowest`, so that their periods differ.

    Args:
        dim: The context's width, which is even.
        noise: The standard deviation of δ.
        step: The fastest pair's mean rotation in a trial, in radians.
        slowest: The slowest pair's speed, as a fraction of that.
        radius: The context's norm.

    Example:
        >>> BoundedContext(radius=2.5)(episodes=1, trials=3).norm(dim=2)
        tensor([[2.5000, 2.5000, 2.5000]])
    """

    test_conditions = ("slowest", "radius")

    @checked
    def __init__(
        self,
        dim: Width = 4,
        noise: Weight = 0.15,
        step: Positive = 0.35,
        slowest: Positive = 0.3,
        radius: Positive = 2.5,
    ) -> None:
        if dim % 2:
            raise ValueError(f"dim: {dim} is odd, and the context rotates in pairs of dimensions.")
        super().__init__(dim, noise, step)
        self.slowest, self.radius = slowest, radius

    def forward(self, episodes: int, trials: int) -> Tensor:
        pair_count = self.dim // 2
        angles = self.sample_walk(episodes, trials, pair_count) * self.slowest ** torch.linspace(0, 1, pair_count)
        return torch.cat([angles.cos(), angles.sin()], dim=2) * self.radius / pair_count**0.5
