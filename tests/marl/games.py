"""Small PettingZoo games."""

import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Recall(ParallelEnv):
    """Each player observes a cue once. Three steps later, both receive 1 if both repeat theirs. Chance is 0.25."""

    possible_agents = ("left", "right")

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Box(0, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def render(self):
        return np.full((8, 8, 3), 60 * self.step_count, np.uint8)

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        self.cues = dict(zip(self.agents, np.random.default_rng(seed).integers(2, size=2).tolist(), strict=True))
        return {agent: np.eye(2)[cue] for agent, cue in self.cues.items()}, {}

    def step(self, actions):
        self.step_count += 1
        is_done = self.step_count == 4
        outcome = np.zeros(2), float(is_done and actions == self.cues), is_done, False, {}
        self.agents = [] if is_done else self.agents
        return [dict.fromkeys(actions, part) for part in outcome]


class UnequalLengths(Recall):
    """An action is its own reward. The left player terminates after 2 steps; the right one is truncated after 5."""

    def step(self, actions):
        assert list(actions) == self.agents
        self.step_count += 1
        terminated = {agent: agent == "left" and self.step_count == 2 for agent in actions}
        self.agents = [agent for agent in actions if not terminated[agent] and self.step_count < 5]
        return dict.fromkeys(actions, np.ones(2)), actions, terminated, dict.fromkeys(actions, self.step_count == 5), {}


class Constant(Recall):
    """Every step has the same observation and reward."""

    def __init__(self, space=None, observation=(0, 0), reward=1.0, info=None):
        self.space, self.observation, self.reward, self.info = (
            space or spaces.Box(0, 1, (2,)),
            observation,
            reward,
            info,
        )

    def observation_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        super().reset(seed)
        return [dict.fromkeys(self.agents, part) for part in (self.observation, self.info or {})]

    def step(self, actions):
        _, _, terminated, truncated, _ = super().step(actions)
        observations, rewards, infos = (
            dict.fromkeys(actions, part) for part in (self.observation, self.reward, self.info)
        )
        return observations, rewards, terminated, truncated, infos


class Categorical(Constant):
    def __init__(self):
        super().__init__(spaces.MultiDiscrete([3, 4]), np.array([2, 3]), reward=np.ones(1))


class FrameStack(Constant):
    def __init__(self):
        super().__init__(spaces.Box(0, 255, (4, 84, 84), np.uint8), np.full((4, 84, 84), 200, np.uint8))


class MaskedInInfo(Constant):
    """Action 1 is illegal."""

    mask = np.array([1, 0, 1], np.int8)

    def __init__(self):
        super().__init__(info={"action_mask": self.mask})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def step(self, actions):
        assert 1 not in actions.values()
        return super().step(actions)


class MaskedInObservation(MaskedInInfo):
    def __init__(self):
        space = spaces.Dict(observation=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))
        Constant.__init__(self, space, {"observation": 1, "action_mask": self.mask})


class Logged(Recall):
    """Appends its construction and its closing to events.log."""

    def __init__(self, render_mode=None):
        self.log_event("open")

    def close(self):
        self.log_event("close")

    def log_event(self, name):
        with Path("events.log").open("a") as file:
            print(name, file=file)


class Failing(Logged):
    """Fails once, after some training, in the way that the file `fault` names."""

    total_steps = 0

    def step(self, actions):
        self.total_steps += 1
        if self.total_steps > 38 and (file := Path("fault")).exists():
            fault = file.read_text()
            file.unlink()
            if fault == "exit":
                os.kill(os.getpid(), signal.SIGTERM)
            raise KeyError("apple")
        return super().step(actions)


class Hanging(Logged):
    def step(self, actions):
        signal.pause()


class Continuous(Logged):
    def action_space(self, agent):
        return spaces.Box(0, 1, (1,))


class Unseeded(Recall):
    """Draws from the global generator, and starts a process that it never terminates."""

    def reset(self, seed=None, options=None):
        multiprocessing.get_context("fork").Process(target=signal.pause).start()
        return super().reset(np.random.randint(2**31))


class StaleAgents(Recall):
    def step(self, actions):
        outcome, self.agents = super().step(actions), list(self.possible_agents)
        return outcome
