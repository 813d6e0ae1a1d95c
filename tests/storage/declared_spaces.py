"""Environments on which `preprocess` has an effect. The runs in tests/data/format1_agents.tar.xz name them."""

import gymnasium as gym
import numpy as np
from matching_game import MatchingGame

# Name: the observations' shape, and the exclusive bound of their bytes.
LAYOUTS = {"ChannelFirst": ((3, 8, 8), 256), "Strided": ((35, 35, 1), 256), "Counts": ((5, 5, 2), 4)}
LAYOUTS |= {"Averaged": ((129, 129, 1), 256)}


def create_images(name):
    """One observation for each cue."""
    shape, bound = LAYOUTS[name]
    return np.random.default_rng(0).integers(bound, size=(2, *shape), dtype=np.uint8)


class ImageEnv(gym.Env):
    """Rewards the action that equals the cue."""

    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, name, render_mode=None):
        self.images, self.observation_space = create_images(name), gym.spaces.Box(0, 255, LAYOUTS[name][0], np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.images[self.cue], {}

    def step(self, action):
        reward = float(action == self.cue)
        return self.reset()[0], reward, False, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


for layout in LAYOUTS:
    gym.register(f"{layout}-v0", "declared_spaces:ImageEnv", kwargs={"name": layout}, disable_env_checker=True)


class ChannelFirst(MatchingGame):
    """`MatchingGame` on the layout with the name of the class."""

    def observation_space(self, agent):
        return gym.spaces.Box(0, 255, LAYOUTS[type(self).__name__][0], np.uint8)

    def sample_observations(self):
        super().sample_observations()
        return dict.fromkeys(self.agents, create_images(type(self).__name__)[self.cue])


class Counts(ChannelFirst):
    pass


class Averaged(ChannelFirst):
    pass


class Masked(MatchingGame):
    """Declares action 0 illegal, and accepts it."""

    def step(self, actions):
        return *super().step(actions)[:4], {agent: {"action_mask": np.array([0, 1], np.int8)} for agent in actions}
