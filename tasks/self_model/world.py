"""The environments of a population. An event is a few actions, and then their cost."""

import weakref
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from metacog.rl.registry import make_registered
from metacog.rl.resumable import ResumableEnv

RANDOM_STEP_COUNT, RANDOM_EPISODE_LENGTH = 1000, 20


class Events(NamedTuple):
    """Observations are `(events, steps + 1, width)`, and actions `(events, steps, width)`, each from −1 to 1."""

    observations: np.ndarray
    actions: np.ndarray
    intrinsic_costs: np.ndarray


class World:
    """A copy of an environment for each agent."""

    steps: ClassVar[int] = 1
    """Actions in an event."""

    effort: ClassVar[float] = 0.0
    """What an action costs, for each unit of its squared length."""

    observation_width: int
    action_width: int

    def begin_event(self) -> np.ndarray:
        """What each agent observes as an event begins."""
        raise NotImplementedError

    def apply_actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take `(agents, steps, width)`. Returns the observations at the end, and the realised costs."""
        raise NotImplementedError

    def sample_random_events(self, groups: int, size: int, rng: np.random.Generator) -> Events:
        """Events of random actions. Whatever is hidden about the world is the same within a group."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The state between two events, as tensors and plain data."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restore a world that was created with the same arguments. Returns whether the result is exact."""
        raise NotImplementedError

    def close(self) -> None:
        """Release the environments."""


class GymWorld(World):
    """A Gymnasium environment with continuous actions. An event holds one action; its cost is minus the reward."""

    def __init__(self, name: str, agents: int, hold: int, episode_cap: int, rng: np.random.Generator) -> None:
        self.name, self.hold, self.episode_cap = name, hold, episode_cap
        self.random_event_seed = int(rng.integers(2**32))
        stack = ExitStack()
        self.finalizer = weakref.finalize(self, stack.close)  # also if the constructor raises, or a user's script ends
        self.envs = [stack.enter_context(ResumableEnv(make_registered(name))) for _ in range(agents)]
        self.actions: Any = self.envs[0].action_space
        if not (isinstance(self.actions, gym.spaces.Box) and self.actions.is_bounded()):
            raise ValueError(f"env: {name} has the actions {self.actions}; planning needs continuous, bounded ones.")
        if not isinstance(observations := self.envs[0].observation_space, gym.spaces.Box):
            raise ValueError(f"env: {name} has the observations {observations}, and the agent needs arrays.")
        self.observation_width, self.action_width = observations.low.size, self.actions.low.size
        starts = [env.reset(seed=int(rng.integers(2**32)))[0] for env in self.envs]
        self.observed = np.array(starts, np.float32).reshape(agents, -1)
        self.step_counts, self.episodes = np.zeros((2, agents), int)

    def close(self) -> None:
        self.finalizer()

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: torch.tensor(getattr(self, name)) for name in ("observed", "step_counts", "episodes")}
        return {"env_states": [env.state_dict() for env in self.envs], "arrays": arrays}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        vars(self).update({name: values.cpu().numpy().copy() for name, values in state["arrays"].items()})
        is_exact = True
        for agent, (env, env_state) in enumerate(zip(self.envs, state["env_states"], strict=True)):
            if not env.load_state_dict(env_state):
                self.observed[agent], self.step_counts[agent], is_exact = np.ravel(env.reset()[0]), 0, False
        return is_exact

    def begin_event(self) -> np.ndarray:
        return self.observed.copy()

    def apply_actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.actions.low, self.actions.high
        fractions = (actions.reshape(-1, *low.shape) + 1) / 2
        scaled_actions = (low + fractions * (high - low)).clip(low, high).astype(low.dtype)
        ends, costs = np.empty_like(self.observed), np.zeros(len(self.envs), np.float32)
        for agent, (env, action) in enumerate(zip(self.envs, scaled_actions, strict=True)):
            for _ in range(self.hold):
                observed, reward, terminated, truncated, _ = env.step(action)
                ends[agent], self.step_counts[agent] = np.ravel(observed), self.step_counts[agent] + 1
                costs[agent] -= reward
                if terminated or truncated or self.step_counts[agent] >= self.episode_cap:
                    observed, self.step_counts[agent] = env.reset()[0], 0
                    self.episodes[agent] += 1
                    break
            self.observed[agent] = np.ravel(observed)
        return ends, costs

    def sample_random_events(self, groups: int, size: int, rng: np.random.Generator) -> Events:
        chosen = rng.integers(RANDOM_STEP_COUNT * RANDOM_EPISODE_LENGTH, size=groups * size)
        return Events(*(column[chosen] for column in self.random_events))

    @cached_property
    def random_events(self) -> Events:
        """Many short episodes, which see more of the starting states than a few long ones do."""
        rng = np.random.default_rng(self.random_event_seed)
        episode_cap, events = min(self.episode_cap, RANDOM_EPISODE_LENGTH * self.hold), []
        with closing(GymWorld(self.name, RANDOM_EPISODE_LENGTH, self.hold, episode_cap, rng)) as world:
            for actions in rng.uniform(-1, 1, (RANDOM_STEP_COUNT, RANDOM_EPISODE_LENGTH, 1, self.action_width)).astype(
                np.float32
            ):
                start, (end, cost) = world.begin_event(), world.apply_actions(actions)
                events.append((np.stack([start, end], axis=1), actions, cost))
        return Events(*map(np.concatenate, zip(*events, strict=True)))
