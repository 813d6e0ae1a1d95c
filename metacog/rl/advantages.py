"""The targets of on-policy learning."""

import torch
from torch import Tensor

from .part import Part
from .returns import compute_gae
from .rollout import Rollout


class AdvantageEstimator(Part):
    """`MultiAgent`'s `returns`: generalised advantage estimation, for each player from its own rewards.

    The critic's targets are these advantages plus `rollout.values`.

    Args:
        gamma: The discount factor.
        gae_lambda: 0 gives the TD errors, and 1 the Monte Carlo advantages.

    Example:
        >>> ones, is_last = torch.ones(2, 1), torch.tensor([False, True])
        >>> rollout = Rollout._make([ones] * len(Rollout._fields))._replace(active=ones > 0, is_last=is_last)
        >>> AdvantageEstimator(gamma=1.0, gae_lambda=0.5)(rollout).flatten()
        tensor([1.5000, 1.0000])
    """

    def __init__(self, *, gamma: float, gae_lambda: float) -> None:
        self.gamma, self.gae_lambda = gamma, gae_lambda

    def __call__(self, rollout: Rollout) -> Tensor:
        """The advantages, with shape `(step_count, player_count)`."""
        td_errors = rollout.compute_td_errors(self.gamma).cpu().numpy()
        continues = (rollout.active & ~rollout.is_last[:, None]).cpu().numpy()
        return torch.from_numpy(compute_gae(td_errors, continues, self.gamma, self.gae_lambda)).to(rollout.values)
