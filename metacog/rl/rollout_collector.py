"""Running a recurrent policy in a multi-player game."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .part import Part
from .rollout import MASKED_LOGIT, Rollout
from .simulators import SimulatorPool

REWARD_HISTORY_LENGTH = 64  # in an average at the paper's rate, older rewards weigh less than float32 resolves


class RewardCentring(NamedTuple):
    """Values are discounted sums of `scale` × (reward − average), where the average follows the rewards at `rate`.

    Such a sum is a positive multiple of the true return, less a term that no action can change.
    """

    gamma: float
    scale: float
    rate: float

    def compute_terminal_values(self, averages: np.ndarray) -> np.ndarray:
        """The value of receiving no further reward. A value of 0 would give the last rewards too much weight."""
        return -self.scale * averages / (1 - self.gamma * (1 - self.rate)) if self.rate else averages


class PolicyOutput(NamedTuple):
    """A policy's output for one frame. All but `hidden` have a row for each player; `log_odds` may be empty."""

    logits: Tensor
    values: Tensor
    log_odds: Tensor
    hidden: Tensor


class RolloutCollector(Part):
    """`MultiAgent`'s `collector`: plays episodes in training, validation and testing, a few steps at a time.

    Args:
        environments: Runs the episodes. It is closed with the collector.
        policy: Maps the observations, the global state and the recurrent state to a `PolicyOutput`.
        initial_hidden: The recurrent state at the start of an episode, on the policy's device.
        generators: For each episode, the generator from which its actions are drawn.
        episode_length: The steps after which an episode is truncated.
        centring: How rewards are transformed for learning.

    Attributes:
        returns: Each player's return in the current episode.
        finished_returns: `returns` of every finished episode, until the caller clears the list.

    Example:
        >>> class Greedy(RolloutCollector):
        ...     def select_actions(self, logits):
        ...         return logits.argmax(1)
    """

    def __init__(
        self,
        *,
        environments: SimulatorPool,
        policy: Callable[[Tensor, Tensor, Tensor], PolicyOutput],
        initial_hidden: Tensor,
        generators: Iterator[np.random.Generator],
        episode_length: int,
        centring: RewardCentring,
    ) -> None:
        self.environments, self.policy, self.initial_hidden = environments, policy, initial_hidden
        self.generators, self.episode_length, self.centring = generators, episode_length, centring
        self.device, self.empty_state = initial_hidden.device, initial_hidden.new_empty(0)
        self.finished_returns: list[np.ndarray] = []
        self.is_done = True

    def start_episode(self) -> None:
        """Discard the rest of the current episode, and start the next."""
        self.rng = next(self.generators)
        self.frame, self.hidden, self.step_count = self.environments.reset(), self.initial_hidden, 0
        if not self.frame.active.any():
            raise ValueError("env: no player is active after `reset`.")
        player_count, self.is_done = len(self.frame.active), False
        self.returns, self.average_rewards = np.zeros(player_count), np.zeros(player_count, np.float32)
        self.recent_rewards = np.zeros((player_count, REWARD_HISTORY_LENGTH), np.float32)

    def collect_rollout(self, step_count: int) -> Rollout:
        """The next `step_count` steps, of the current episode and of new ones as each ends."""
        steps: list[Rollout] = []
        while len(steps) < step_count:
            if self.is_done:
                self.start_episode()
            steps += islice(self.iter_steps(), step_count - len(steps))
        return Rollout.stack_steps(steps)

    def select_actions(self, logits: np.ndarray) -> np.ndarray:
        """Sample each player's action from `logits`, of shape `(player_count, action_count)`."""
        return (logits + self.rng.gumbel(size=logits.shape)).argmax(1)

    def apply_actions(self, actions: np.ndarray) -> None:
        """Advance the episode by one step."""
        self.frame, self.step_count = self.environments.step(actions), self.step_count + 1
        self.returns += self.frame.rewards
        self.is_done = self.step_count == self.episode_length or not self.frame.active.any()
        if self.is_done:
            self.finished_returns.append(self.returns)

    @torch.inference_mode()
    def iter_steps(self) -> Iterator[Rollout]:
        """The remaining steps of the current episode. Call it again after any change of the policy's weights."""
        observations, state, output = self._run_policy()
        while not self.is_done:
            step: dict[str, Any] = output._asdict() | {"observations": observations, "states": state}
            step |= {"hidden": self.hidden, "step_indices": self.step_count, "active": self.frame.active}
            self.apply_actions(actions := self.select_actions(output.logits.cpu().numpy()))
            rewards, terminated = self.frame.rewards, self.frame.terminated
            self.hidden, self.recent_rewards = output.hidden, np.column_stack([self.recent_rewards[:, 1:], rewards])
            deviations = rewards - self.average_rewards
            self.average_rewards += self.centring.rate * deviations
            observations, state, output = self._run_policy()
            next_values = output.values
            if terminated.any():
                terminal_values = self._to_tensor(self.centring.compute_terminal_values(self.average_rewards))
                next_values = terminal_values.where(self._to_tensor(terminated), next_values)
            step |= {"actions": actions, "is_last": self.is_done, "recent_rewards": self.recent_rewards}
            step |= {"next_values": next_values, "centred_rewards": self.centring.scale * deviations}
            yield Rollout(**step)

    def close(self) -> None:
        self.environments.close()

    def _run_policy(self) -> tuple[Tensor, Tensor, PolicyOutput]:
        observations = self._to_tensor(self.frame.observations)
        state = self.empty_state if self.frame.state is None else self._to_tensor(self.frame.state)
        output = self.policy(observations, state, self.hidden)
        if self.frame.action_masks is not None:
            output = output._replace(logits=output.logits.where(self._to_tensor(self.frame.action_masks), MASKED_LOGIT))
        return observations, state, output

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)
