"""PPO's loss (Schulman et al., 2017)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional as F

from metacog.rl.rollout import MASKED_LOGIT, Minibatch

from .popart import PopArt

HUBER_DELTA = 5.0


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is true, and 0 if it is nowhere true."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def normalise_advantages(advantages: Tensor, active: Tensor) -> Tensor:
    """To a mean of 0 and a standard deviation of 1 over the `active` steps."""
    deviations = advantages - compute_masked_mean(advantages, active)
    return deviations / (compute_masked_mean(deviations**2, active).sqrt() + 1e-5)


@dataclass(frozen=True)
class PPOLoss:
    """The clipped surrogate objective, the entropy bonus and the value loss. The fields are `MultiAgent`'s."""

    clip: float
    value_clip: float | None
    entropy_weight: float
    value_weight: float

    def __call__(
        self, logits: Tensor, values: Tensor, minibatch: Minibatch, players: slice, value_head: PopArt
    ) -> dict[str, Tensor]:
        """Each term's mean over the active `players`, whose current `logits` and standardised `values` are given."""
        rollout = minibatch.rollout
        active, actions, old_logits, old_values, advantages, returns = (
            column[:, :, players]
            for column in (rollout.active, rollout.actions, rollout.logits, rollout.values, *minibatch[1:3])
        )
        logits = logits.masked_fill(old_logits == MASKED_LOGIT, MASKED_LOGIT)
        policy, old_policy = (Categorical(logits=item, validate_args=False) for item in (logits, old_logits))
        ratio = (policy.log_prob(actions) - old_policy.log_prob(actions)).exp()
        targets = value_head.standardise_returns(returns)
        compute_errors = partial(F.huber_loss, target=targets, reduction="none", delta=HUBER_DELTA)
        errors = compute_errors(values)
        if self.value_clip:
            old_values = value_head.standardise_returns(old_values)
            clipped_values = values.clamp(old_values - self.value_clip, old_values + self.value_clip)
            errors = errors.maximum(compute_errors(clipped_values))
        losses = {
            "policy_loss": -torch.minimum(ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages),
            "entropy_loss": -self.entropy_weight * policy.entropy(),
            "value_loss": self.value_weight * errors,
        }
        return {name: compute_masked_mean(loss, active) for name, loss in losses.items()}
