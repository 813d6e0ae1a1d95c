"""Filling a replay buffer by acting in a vector environment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .buffer import ReplayBuffer
from .environments import VectorEnvironment
from .part import Part
from .streams import RandomStreams, to_indices

MAX_HOLD_STEPS = 100
EXPLORATION_DRAW_COUNT = 3

Policy = Callable[[Tensor], tuple[Tensor, Tensor | float]]
"""From states of shape `(seed_count, env_count, ...)` to the greedy actions and ε, the chance of a random one."""


def select_random_actions(states: Tensor) -> tuple[Tensor, float]:
    """The `Policy` with ε = 1."""
    return states.new_zeros(states.shape[:2], dtype=torch.int64), 1.0


class Collector(Part):
    """Fills a replay buffer by ε-greedy play. Override `select_actions` for another kind of exploration.

    Args:
        envs: The environments.
        replay: Receives every transition.
        streams: Draw the exploration, and the agent's samples from `replay`.
        holding: The share of environments that repeat each random action for a Zipf(2) number of steps (Dabney et
            al., 2021). That finds rewards at the end of a long straight path, as in Freeway.

    Example:
        >>> from metacog.tasks import SingleAgent
        >>> streams = (agent := SingleAgent()).create_streams(0)
        >>> collector = agent.open_collector(agent.open_environments("breakout", 2, streams), 100, streams)
        >>> collector.collect_steps(select_random_actions, collector.draw_uniforms(5))
        >>> collector.replay.step_count
        tensor(5)
    """

    def __init__(
        self, *, envs: VectorEnvironment, replay: ReplayBuffer, streams: RandomStreams, holding: float = 0.0
    ) -> None:
        self.envs, self.replay, self.streams, self.is_closed = envs, replay, streams, False
        self.env_count = envs.states.shape[1]
        self.is_holding = torch.arange(self.env_count, device=streams.device) < holding * self.env_count
        durations = torch.arange(1, MAX_HOLD_STEPS, device=streams.device)
        self.duration_cdf = (6 / (torch.pi * durations) ** 2).cumsum(0)
        self.held_actions, self.remaining_steps = torch.zeros_like(envs.step_counts), torch.zeros_like(envs.step_counts)

    def draw_uniforms(self, step_count: int) -> Tensor:
        """The random numbers that `collect_steps` needs for `step_count` steps."""
        return self.streams.draw_uniforms(step_count, EXPLORATION_DRAW_COUNT + self.envs.draw_count, self.env_count)

    def select_actions(self, greedy_actions: Tensor, epsilon: Tensor | float, uniforms: Tensor) -> Tensor:
        """An action for each environment, from a `Policy`'s result and `uniforms` of shape `(3, *actions.shape)`."""
        is_starting = (uniforms[0] < epsilon) & (self.remaining_steps == 0)
        durations = 1 + self.is_holding * torch.bucketize(uniforms[1].contiguous(), self.duration_cdf)
        self.held_actions.copy_(to_indices(uniforms[2], self.envs.action_count).where(is_starting, self.held_actions))
        remaining_steps = durations.where(is_starting, self.remaining_steps)
        self.remaining_steps.copy_((remaining_steps - 1).clamp(min=0))
        return self.held_actions.where(remaining_steps > 0, greedy_actions)

    @torch.no_grad()
    def collect_steps(self, policy: Policy, uniforms: Tensor) -> None:
        """Step every environment, and add the steps to `replay`. `uniforms` is a result of `draw_uniforms`."""
        for draws in uniforms.unbind(1):
            exploration_draws, env_draws = draws[:, :EXPLORATION_DRAW_COUNT], draws[:, EXPLORATION_DRAW_COUNT:]
            actions = self.select_actions(*policy(self.envs.states), exploration_draws.transpose(0, 1))
            step = self.envs.step(actions, env_draws.mT)
            self.remaining_steps.masked_fill_(step.terminated | step.truncated, 0)
            self.replay.add_step(step)

    def close(self) -> None:
        """Close the environments. `replay` and `state_dict` still work."""
        self.is_closed = True
        self.envs.close()

    def state_dict(self) -> dict[str, Any]:
        """On the CPU, since DDP would gather a GPU's tensors into a new context on that GPU for every other rank."""
        state = {
            "replay": self.replay.state_dict(),
            "envs": self.envs.state_dict(),
            "streams": self.streams.state_dict(),
            "exploration_state": torch.stack([self.held_actions, self.remaining_steps]),
        }
        return tree_map_only(Tensor, Tensor.cpu, state)

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Return whether the episodes continue. If they have no log or do not repeat, they are truncated."""
        self.replay.load_state_dict(state["replay"])
        if "envs" in state:
            self.streams.load_state_dict(state["streams"])
            if self.envs.load_state_dict(state["envs"]):
                self.held_actions.copy_(state["exploration_state"][0])
                self.remaining_steps.copy_(state["exploration_state"][1])
                return True
        self.envs.awaits_reset.fill_(True)
        self.replay.truncate_episodes()
        return False
