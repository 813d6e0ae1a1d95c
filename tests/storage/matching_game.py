"""A minimal PettingZoo game. The format-1 run of `MultiAgent` in tests/data names it."""

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv


class MatchingGame(ParallelEnv):
    """At each step both players observe one cue, and each earns 1 if its action equals the cue."""

    possible_agents = ("first", "second")

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (2,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def sample_observations(self):
        self.cue = int(self.rng.integers(2))
        return dict.fromkeys(self.agents, np.eye(2, dtype=np.float32)[self.cue])

    def reset(self, seed=None, options=None):
        self.agents, self.rng = list(self.possible_agents), np.random.default_rng(seed)
        return self.sample_observations(), {}

    def step(self, actions):
        rewards = {agent: float(action == self.cue) for agent, action in actions.items()}
        is_done = dict.fromkeys(actions, False)
        return self.sample_observations(), rewards, is_done, is_done, {agent: {} for agent in actions}
