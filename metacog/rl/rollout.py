"""On-policy experience, and its division into minibatches of sequences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from .part import Part

MASKED_LOGIT = -1e9  # finite, since the entropy's gradient at -inf is NaN


class Rollout(NamedTuple):
    """Consecutive steps of one game after another.

    A column has the shape `(step_count, player_count, ...)` unless it is described otherwise.

    Attributes:
        states: `(step_count, ...)`, the global states; empty without a centralised or a team critic.
        hidden: `(step_count, ...)`, the policy's recurrent state before each step.
        step_indices: `(step_count,)`, the number of earlier steps in the episode.
        is_last: `(step_count,)`, whether the step ends an episode, or its game's part of a training rollout.
        active: Whether the player acted.
        logits: `MASKED_LOGIT` for an illegal action.
        log_odds: The wagers; empty unless the policy computes them.
        next_values: The critic's estimate, also after truncation, unless the player's episode has terminated.
        recent_rewards: The latest rewards of the episode, with the step's own last.
        centred_rewards: The rewards from which values are learned; see `RewardCentring`.
    """

    observations: Tensor
    states: Tensor
    hidden: Tensor
    step_indices: Tensor
    is_last: Tensor
    active: Tensor
    actions: Tensor
    logits: Tensor
    log_odds: Tensor
    values: Tensor
    next_values: Tensor
    recent_rewards: Tensor
    centred_rewards: Tensor

    @property
    def is_first(self) -> Tensor:
        """Whether each step begins an episode."""
        return self.step_indices == 0

    @classmethod
    def stack_steps(cls, steps: Sequence[Self]) -> Self:
        """Join single steps. Their NumPy columns are moved to the device in one transfer each."""
        columns: Iterator[Any] = zip(*steps, strict=True)
        return cls._make(
            torch.stack(column)
            if isinstance(column[0], Tensor)
            else torch.as_tensor(np.array(column), device=steps[0].values.device)
            for column in columns
        )

    def split_games(self, game_count: int) -> "Rollout":
        """Turn the steps of `game_count` concurrent games into those of the first, then of the second, and so on."""
        is_last = self.is_last.clone()
        is_last[-1] = True  # no advantage may reach into another game's steps
        return Rollout._make(
            column.repeat(game_count) if column.dim() == 1 else torch.cat(column.tensor_split(game_count, dim=1))
            for column in self._replace(is_last=is_last)
        )

    def compute_entropies(self) -> Tensor:
        """The policy's entropy wherever a player was active, with shape `(active_count,)`."""
        return Categorical(logits=self.logits[self.active], validate_args=False).entropy()

    def compute_td_errors(self, gamma: float) -> Tensor:
        """r + gamma × V(next) − V, and 0 where a player was inactive."""
        return (self.centred_rewards + gamma * self.next_values - self.values) * self.active


class Minibatch(NamedTuple):
    """A rollout with the targets of its steps. Once sampled, every column starts `(step_count, sequence_count)`."""

    rollout: Rollout
    advantages: Tensor
    returns: Tensor
    deserved: Tensor

    def map_columns(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to every column, the rollout's included."""
        return type(self)(Rollout._make(map(function, self.rollout)), *map(function, self[1:]))


class RolloutBuffer(Part):
    """`MultiAgent`'s `buffer`: cuts a rollout into sequences, and shuffles them into minibatches in each epoch.

    Args:
        sequence_length: The steps through which gradients flow.
        epoch_count: The passes over a rollout.
        minibatch_count: The minibatches in a pass.

    Attributes:
        update_count: How many minibatches `sample_minibatches` yields, from which the task computes its budget.

    Example:
        >>> steps = torch.arange(12)
        >>> batch = Minibatch(Rollout._make([steps] * len(Rollout._fields)), steps, steps, steps)
        >>> buffer = RolloutBuffer(sequence_length=3, epoch_count=1, minibatch_count=2)
        >>> [tuple(minibatch.returns.shape) for minibatch in buffer.sample_minibatches(batch)]
        [(3, 2), (3, 2)]
    """

    def __init__(self, *, sequence_length: int, epoch_count: int, minibatch_count: int) -> None:
        self.sequence_length, self.epoch_count, self.minibatch_count = sequence_length, epoch_count, minibatch_count
        self.update_count = epoch_count * minibatch_count

    def sample_minibatches(self, batch: Minibatch) -> Iterator[Minibatch]:
        """`batch` is a whole rollout, in its own order."""
        sequence_count = len(batch.returns) // self.sequence_length
        sequences = batch.map_columns(lambda column: column.unflatten(0, (sequence_count, self.sequence_length)))
        for _ in range(self.epoch_count):
            for indices in torch.randperm(sequence_count).tensor_split(self.minibatch_count):
                yield sequences.map_columns(lambda column: column[indices].transpose(0, 1))  # noqa: B023
