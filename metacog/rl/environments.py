"""Copies of an environment with discrete actions, for each seed of a cohort, stepped together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .backends import Backend, HostBackend, TensorBackend, TensorGame
from .part import Part
from .spaces import ObservationConverter
from .streams import RandomStreams


class EnvironmentSpec(NamedTuple):
    """How to create and read an environment.

    Attributes:
        source: Tensor functions, or a function that returns one Gymnasium environment.
        convert: Converts its observations.
        template: Zeros in the form of a network's input, which may have more channels than `convert` gives.
        action_count: Actions are the integers from 0 to this, exclusive.
        has_counts: The result of `detect_counts`.
    """

    source: TensorGame | Callable[..., gym.Env[Any, Any]]
    convert: ObservationConverter
    template: np.ndarray
    action_count: int
    has_counts: bool = False

    @property
    def is_tensor(self) -> bool:
        return not callable(self.source)


class Step(NamedTuple):
    """One transition in each environment. Every tensor has the leading dimensions `(seed_count, env_count)`."""

    action: Tensor
    reward: Tensor
    successor: Tensor
    terminated: Tensor
    truncated: Tensor


class VectorEnvironment(Part):
    """Copies of an environment, each of which is reset when its episode ends.

    After a termination, the successor is the new episode's first observation. After a truncation it is the final
    observation, whose value completes the return; the next step then only resets the copy, and is not learned from.

    Args:
        spec: The environment.
        count: The number of copies for each seed.
        episode_cap: The steps after which an episode is truncated.
        streams: Seed the copies, and give the device.
        is_resumable: Whether a Gymnasium environment logs its actions, which `state_dict` needs.

    Attributes:
        states: The current observations, with shape `(seed_count, count, *spec.template.shape)`.

    Example:
        >>> from metacog.tasks import SingleAgent
        >>> envs = (agent := SingleAgent(episode_cap=1)).open_environments("breakout", 2, agent.create_streams(0))
        >>> envs.step(torch.tensor([[0, 1]]), torch.rand(1, 2, envs.draw_count)).truncated
        tensor([[True, True]])
    """

    def __init__(
        self, *, spec: EnvironmentSpec, count: int, episode_cap: int, streams: RandomStreams, is_resumable: bool = False
    ) -> None:
        self.action_count, self.episode_cap, self.is_tensor = spec.action_count, episode_cap, spec.is_tensor
        self.step_counts = torch.zeros(len(streams), count, dtype=torch.int64, device=streams.device)
        self.awaits_reset = torch.zeros_like(self.step_counts, dtype=torch.bool)
        template = torch.from_numpy(spec.template).to(streams.device)
        self.states = template.new_zeros(*self.step_counts.shape, *template.shape)
        self.channels = np.s_[..., : spec.convert.template.shape[-1]]
        self.backend: Backend = (
            HostBackend(spec.source, spec.convert, count, streams, is_resumable)
            if callable(spec.source)
            else TensorBackend(spec.source, count, streams)
        )
        self.draw_count = self.backend.draw_count
        self.states[self.channels] = self.backend.read_observations()

    def step(self, actions: Tensor, uniforms: Tensor) -> Step:
        """Take `actions` of shape `(seed_count, count)`. `uniforms` has a further dimension of `draw_count`."""
        rewards, terminated, truncated = self.backend.step(actions, self.awaits_reset, uniforms)
        self.step_counts.add_(1).masked_fill_(terminated | self.awaits_reset, 0)
        truncated = (truncated & ~terminated) | (self.step_counts >= self.episode_cap)
        self.awaits_reset.copy_(truncated)
        self.states[self.channels] = self.backend.read_observations()
        return Step(actions, rewards, self.states, terminated, truncated)

    def select_copies(self, seeds: Tensor, indices: Tensor) -> None:
        """From now on, step only the copies at `[seeds, indices]`, which broadcast to `(seed_count, count)`."""
        rows = seeds, indices
        self.backend.select_copies(*rows)
        self.states, self.step_counts = self.states[rows], self.step_counts[rows]
        self.awaits_reset = self.awaits_reset[rows]

    def close(self) -> None:
        """Close every copy, once. `state_dict` still works."""
        self.backend.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "backend": self.backend.state_dict(),
            "step_counts": self.step_counts,
            "awaits_reset": self.awaits_reset,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Return whether the episodes continue. If not, they must be truncated."""
        self.step_counts.copy_(state["step_counts"])
        self.awaits_reset.copy_(state["awaits_reset"])
        is_restored = self.backend.load_state_dict(state["backend"])
        self.states[self.channels] = self.backend.read_observations()
        return is_restored
