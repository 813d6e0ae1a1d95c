"""From a replay buffer to minibatches with TD targets."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from metacog.components import WagerTarget
from metacog.rl import LambdaReturns, ReplayBuffer
from metacog.rl.buffer import DRAWS_PER_SEGMENT, Segments

from .acting import ActingAgent
from .network import QNetwork


class Minibatch(NamedTuple):
    """The transitions of one update. `recent_rewards` and `target_values` have no columns unless they are needed."""

    states: Tensor
    actions: Tensor
    td_targets: Tensor
    is_valid: Tensor
    recent_rewards: Tensor
    target_values: Tensor
    rehearsed: tuple[Tensor, ...] = ()


class SamplingAgent(ActingAgent):
    """Samples sequences with their targets, for several updates at once. Its subclass sets the attributes below."""

    target_q: QNetwork
    estimate_returns: LambdaReturns
    action_gap: float
    confidence_bootstraps: bool

    def count_draws(self, update_count: int) -> int:
        """The random numbers that `sample_minibatches` needs for each seed."""
        return DRAWS_PER_SEGMENT * -(-update_count * self.batch_size // self.design.sequence)

    def sample_minibatches(self, replay: ReplayBuffer, count: int, uniforms: Tensor) -> list[Minibatch]:
        """Successive transitions of a sequence are spread over the minibatches."""
        indices = replay.sample_indices(
            uniforms.unflatten(1, (-1, DRAWS_PER_SEGMENT)), self.segment_length, self.design.sequence
        )
        columns = (column.split(self.batch_size, dim=1)[:count] for column in self.read_transitions(replay, indices))
        return [Minibatch(*fields) for fields in zip(*columns, strict=True)]

    @torch.no_grad()
    def read_transitions(self, replay: ReplayBuffer, indices: Tensor) -> list[Tensor]:
        """The tensors of a `Minibatch` with the `sequence` transitions from each of `indices` on, for every seed."""
        segments = replay.read_segments(indices, self.segment_length)
        window = replay.list_window(indices, 0, self.segment_length)
        targets = self.map_seeds(self.compute_td_targets, "compute_td_targets", segments)
        if "errors" in targets:
            replay.update_priorities(window, targets["errors"] * segments.is_valid)
        rewards = empty = segments.reward[..., None][..., :0]
        if self.wager is not None and "recent_rewards" in cast(WagerTarget, self.target).needs:
            rewards = replay.read_recent_rewards(window)
        columns = segments.state, segments.action, targets["td_targets"], segments.is_valid, rewards
        return self.flatten_sequences(*columns, targets.get("values", empty))

    def flatten_sequences(self, *columns: Tensor) -> list[Tensor]:
        """The transitions to be learned from, as rows. Each column has the shape of a field of `Segments`."""
        return [column[:, : self.design.sequence].flatten(1, 2) for column in columns]

    def compute_td_targets(self, segments: Segments) -> dict[str, Tensor]:
        """For one seed: the λ-return on the successors' values, minus gap × (max Q_target(s) − Q_target(s, a))."""
        design, successors = self.design, segments.state[1:]
        needs_own_values = self.action_gap or design.priority_exponent or self.policy_network is not self.q
        values = apply_to_segments(self.target_q, segments.state if needs_own_values else successors)
        next_values, trace_decay = values[-len(successors) :], design.trace_decay
        next_actions = (apply_to_segments(self.q, successors) if design.double else next_values).argmax(-1)
        next_values = select_values(next_values, next_actions).lerp(next_values.mean(-1), design.target_epsilon)
        if self.confidence_bootstraps:
            confidence = self.compute_confidence(
                apply_to_segments(lambda rows: self.compute_wagers(rows)[1], successors)
            )
            trace_decay = 1 - (2 * confidence * (1 - trace_decay)).clamp(max=1)  # type: ignore[assignment]
        returns = self.estimate_returns(
            segments.reward, next_values, segments.terminated, segments.truncated, trace_decay
        )
        if not needs_own_values:
            return {"td_targets": returns}
        own_values = select_values(values[:-1], segments.action)
        td_targets = returns - self.action_gap * (values[:-1].amax(-1) - own_values)
        return {"td_targets": td_targets, "errors": (td_targets - own_values).abs(), "values": values}


def select_values(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(-1, actions[..., None])[..., 0]


def apply_to_segments(function: Callable[[Tensor], Any], states: Tensor) -> Tensor:
    """`function` on all `states` of shape `(length, segment_count, ...)` at once."""
    return function(states.flatten(0, 1)).unflatten(0, states.shape[:2])
