"""Returns and advantages. Time is the first axis of every array, and any further axes are independent."""

import numpy as np
import torch
from torch import Tensor

from .part import Part


class LambdaReturns(Part):
    """Peng's Q(λ) over a segment: G[t] = r[t] + γ × ((1 − λ) × V[t + 1] + λ × G[t + 1]), ending in the last value.

    With λ = 1 that is the n-step return. It is called for one seed, under `torch.func.vmap` in a cohort.

    Args:
        gamma: The discount factor.

    Example:
        >>> never = torch.zeros(2, dtype=torch.bool)
        >>> LambdaReturns(gamma=0.5)(torch.ones(2), torch.tensor([0.0, 4.0]), never, never, trace_decay=1.0)
        tensor([2.5000, 3.0000])
    """

    def __init__(self, *, gamma: float) -> None:
        self.gamma = gamma

    def __call__(
        self, rewards: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, trace_decay: Tensor | float
    ) -> Tensor:
        """The return of each transition. Every tensor has the shape `(length, ...)`.

        Args:
            rewards: Each transition's reward.
            next_values: The value of its successor.
            terminated: Whether its return is its reward alone.
            truncated: Whether its successor's value completes its return.
            trace_decay: λ, for all transitions or for each.
        """
        discounts = self.gamma * ~terminated
        weights = discounts * trace_decay * ~truncated
        offsets, returns = rewards + (discounts - weights) * next_values, [next_values[-1]]
        for offset, weight in zip(offsets.unbind()[::-1], weights.unbind()[::-1], strict=True):
            returns.append(torch.addcmul(offset, weight, returns[-1]))
        return torch.stack(returns[:0:-1])


def compute_gae(td_errors: np.ndarray, continues: np.ndarray, gamma: float, lambda_: float) -> np.ndarray:
    """Generalised advantage estimation: A[t] = td_errors[t] + gamma × lambda_ × continues[t] × A[t + 1].

    Args:
        td_errors: Shape `(step_count, ...)`.
        continues: Whether step t + 1 belongs to the same episode as step t. It is broadcast against `td_errors`.
        gamma: The discount factor.
        lambda_: 0 gives the TD errors, and 1 the Monte Carlo advantages.

    Example:
        >>> compute_gae(np.ones(3), np.array([True, False, True]), gamma=1.0, lambda_=0.5)
        array([1.5, 1. , 1. ])
    """
    advantages, decay = td_errors.copy(), gamma * lambda_ * continues
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decay[step] * advantages[step + 1]
    return advantages
