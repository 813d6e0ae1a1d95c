"""The two ways to step copies of an environment: as tensors on the device, or one by one on the host."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .resumable import ResumableEnv
from .spaces import ObservationConverter, to_scalar_reward
from .streams import RandomStreams


class TensorGame(Protocol):
    """Pure functions of a state, which is a named tuple of matrices with a row for each copy."""

    @property
    def draw_count(self) -> int: ...

    def create_state(self, uniforms: Tensor) -> Any: ...

    def advance_state(self, state: Any, action: Tensor, uniforms: Tensor) -> tuple[Any, Tensor, Tensor]: ...

    def render_state(self, state: Any) -> Tensor: ...


class TensorBackend:
    """All copies in each operator, with the state updated in place."""

    def __init__(self, game: TensorGame, count: int, streams: RandomStreams) -> None:
        self.game, self.draw_count, self.shape = game, game.draw_count, (len(streams), -1)
        state = game.create_state(streams.draw_uniforms(count, game.draw_count).flatten(0, 1))
        self.state = state._make(field.clone(memory_format=torch.contiguous_format) for field in state)

    def step(self, actions: Tensor, awaits_reset: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rewards, terminations and truncations. A copy is reset if it terminates, and instead if it `awaits_reset`."""
        uniforms, awaits_reset = uniforms.flatten(0, 1), awaits_reset.flatten()
        advanced, rewards, terminated = self.game.advance_state(self.state, actions.flatten(), uniforms)
        is_reset, initial = (terminated | awaits_reset)[:, None], self.game.create_state(uniforms)
        fields = [torch.where(is_reset, first, current) for first, current in zip(initial, advanced, strict=True)]
        torch._foreach_copy_(list(self.state), fields)
        terminated = (terminated & ~awaits_reset).view(self.shape)
        return rewards.masked_fill(awaits_reset, 0).view(self.shape), terminated, torch.zeros_like(terminated)

    def read_observations(self) -> Tensor:
        return self.game.render_state(self.state).unflatten(0, self.shape)

    def select_copies(self, seeds: Tensor, indices: Tensor) -> None:
        self.state = self.state._make(
            field.unflatten(0, self.shape)[seeds, indices].flatten(0, 1) for field in self.state
        )

    def close(self) -> None:
        pass

    def state_dict(self) -> list[Any]:
        return list(self.state)

    def load_state_dict(self, state: list[Any]) -> bool:
        for field, saved in zip(self.state, state, strict=True):
            field.copy_(saved)
        return True


class HostBackend:
    """Gymnasium environments, with the methods of `TensorBackend`."""

    draw_count = 0

    def __init__(
        self,
        create: Callable[[], gym.Env[Any, Any]],
        convert: ObservationConverter,
        count: int,
        streams: RandomStreams,
        is_resumable: bool,
    ) -> None:
        self.convert, self.streams = convert, streams
        self.observations = np.zeros((len(streams), count, *convert.template.shape), convert.template.dtype)
        with ExitStack() as stack:
            envs = [[stack.enter_context(closing(create())) for _ in range(count)] for _ in range(len(streams))]
            self.envs: list[list[Any]] = [list(map(ResumableEnv, row)) if is_resumable else row for row in envs]
            self.first_action = int(self.envs[0][0].action_space.start)
            self.seed_copies()
            self.exit_stack = stack.pop_all()

    def seed_copies(self) -> None:
        for generator, envs, observations in zip(self.streams.generators, self.envs, self.observations, strict=True):
            observations[:] = [self.convert(env.reset(seed=int(generator.integers(2**32)))[0]) for env in envs]

    def step(self, actions: Tensor, awaits_reset: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outcomes = np.zeros((3, *actions.shape), np.float32)
        choices, resets = (actions + self.first_action).tolist(), awaits_reset.tolist()
        for seed, envs in enumerate(self.envs):
            for index, env in enumerate(envs):
                if not (is_reset := resets[seed][index]):
                    observation, reward, is_reset, is_truncated, _ = env.step(choices[seed][index])
                    outcomes[:, seed, index] = to_scalar_reward(reward), bool(is_reset), bool(is_truncated)
                self.observations[seed, index] = self.convert(env.reset()[0] if is_reset else observation)
        rewards, terminated, truncated = torch.from_numpy(outcomes).to(actions.device)
        return rewards, terminated.bool(), truncated.bool()

    def read_observations(self) -> Tensor:
        return torch.from_numpy(self.observations)

    def select_copies(self, seeds: Tensor, indices: Tensor) -> None:
        self.envs = [[envs[index] for index in row] for envs, row in zip(self.envs, indices.tolist(), strict=True)]
        self.observations = self.observations[seeds.tolist(), indices.tolist()]

    def close(self) -> None:
        self.exit_stack.close()

    def state_dict(self) -> list[Any]:
        return [[env.state_dict() for env in envs] for envs in self.envs]

    def load_state_dict(self, state: list[Any]) -> bool:
        """Replay each copy's log, and return whether all of them repeated. If not, every copy is seeded anew."""
        for envs, logs, observations in zip(self.envs, state, self.observations, strict=True):
            if not all(env.load_state_dict(log) for env, log in zip(envs, logs, strict=True)):
                self.seed_copies()
                return False
            observations[:] = [self.convert(env.observation) for env in envs]
        return True


Backend = TensorBackend | HostBackend
