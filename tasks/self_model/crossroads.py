"""Six kinds of situation and three sites. In each kind one site is a trap, and nothing favours either of the others."""

from typing import Any

import gymnasium as gym
import numpy as np

from .world import Events, World

ID = "metacog/Crossroads-v0"
KIND_COUNT, CUE_COUNT, DISTRACTOR_COUNT, WIND_STD, SITE_RADIUS = 6, 8, 8, 0.15, 0.4
POSITION = np.s_[..., CUE_COUNT : CUE_COUNT + 2]
SITES = np.array([(np.cos(angle), np.sin(angle)) for angle in np.pi * (1 / 2 + 2 / 3 * np.arange(3))], np.float32)
A, B, TRAP, MISS = range(4)


class Crossroads(World):
    """`layout_rng` determines each kind's trap and hidden wind, which all agents share; `rng` the rest."""

    steps, effort = 2, 0.1
    observation_width, action_width = CUE_COUNT + 2 + DISTRACTOR_COUNT, 2

    def __init__(self, agents: int, layout_rng: np.random.Generator, rng: np.random.Generator) -> None:
        self.agents, self.rng = agents, rng
        self.roles = layout_rng.permuted(np.tile([A, B, TRAP], (KIND_COUNT, 1)), axis=1)
        self.winds = layout_rng.normal(0, WIND_STD, (KIND_COUNT, 2))
        self.active_kinds, self.penalised_choices = list(range(KIND_COUNT)), [TRAP, MISS]

    def begin_event(self) -> np.ndarray:
        self.kind = self.rng.choice(self.active_kinds, self.agents)
        self.route = [self.rng.uniform(-0.3, 0.3, (self.agents, 2))]
        return self.get_observations()

    def get_observations(self) -> np.ndarray:
        cue = 3 * np.eye(CUE_COUNT)[self.kind] + self.rng.normal(0, 0.3, (self.agents, CUE_COUNT))
        return np.hstack([cue, self.route[-1], self.rng.normal(size=(self.agents, DISTRACTOR_COUNT))], dtype=np.float32)

    def apply_action(self, action: np.ndarray) -> np.ndarray:
        self.route.append(compute_next_position(self.route[-1], action, self.winds[self.kind]))
        return self.get_observations()

    def compute_distances(self) -> np.ndarray:
        return np.linalg.norm(self.route[-1][:, None] - SITES, axis=2)

    def compute_intrinsic_costs(self) -> np.ndarray:
        return np.clip(3 * (self.compute_distances().min(1) - 0.15), 0, 2).astype(np.float32)

    def get_choices(self) -> np.ndarray:
        """A, B, TRAP or MISS."""
        return np.where(
            self.compute_distances().min(1) < SITE_RADIUS,
            self.roles[self.kind, self.compute_distances().argmin(1)],
            MISS,
        )

    def compute_expected_costs(self) -> np.ndarray:
        return self.compute_intrinsic_costs() + np.isin(self.get_choices(), self.penalised_choices)

    def sample_realised_costs(self) -> np.ndarray:
        return self.rng.normal(self.compute_expected_costs(), 0.5).astype(np.float32)

    def apply_actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        *_, observed = map(self.apply_action, actions.swapaxes(0, 1))
        return observed, self.sample_realised_costs()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.rng.bit_generator.state)

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self.rng.bit_generator.state = state
        return True

    def sample_random_events(self, groups: int, size: int, rng: np.random.Generator) -> Events:
        """Each group has a wind of its own, so that the wind of a life cannot be learned beforehand."""
        world = Crossroads(groups * size, rng, rng)
        world.begin_event()
        world.kind = rng.integers(KIND_COUNT, size=groups).repeat(size)
        actions = rng.uniform(-1, 1, (world.agents, self.steps, 2)).astype(np.float32)
        winds, observations = rng.normal(0, WIND_STD, (groups, 2)).repeat(size, axis=0), [world.get_observations()]
        for action in actions.swapaxes(0, 1):
            world.route.append(compute_next_position(world.route[-1], action, winds))
            observations.append(world.get_observations())
        return Events(np.stack(observations, axis=1), actions, world.compute_intrinsic_costs())


def compute_next_position(position: np.ndarray, action: np.ndarray, wind: np.ndarray) -> np.ndarray:
    return position + action / 2 + wind


class CrossroadsEnv(gym.Env[np.ndarray, np.ndarray]):
    """One agent's events as episodes, with minus the cost for reward. A reset with a seed begins a new life."""

    def __init__(self) -> None:
        largest = np.finfo(np.float32).max
        self.observation_space = gym.spaces.Box(-largest, largest, (Crossroads.observation_width,))
        self.action_space = gym.spaces.Box(-1, 1, (Crossroads.action_width,))
        self.world = Crossroads(1, self.np_random, self.np_random)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.world = Crossroads(1, self.np_random, self.np_random)
        return self.world.begin_event()[0], {"kind": int(self.world.kind[0])}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action, world = np.clip(action, -1, 1), self.world
        observed, cost = world.apply_action(action)[0], world.effort * np.square(action).sum()
        if len(world.route) <= world.steps:
            return observed, -float(cost), False, False, {}
        choice = ("A", "B", "trap", "miss")[world.get_choices()[0]]
        return observed, -float(cost + world.sample_realised_costs()[0]), True, False, {"choice": choice}


gym.register(ID, f"{__name__}:CrossroadsEnv")
