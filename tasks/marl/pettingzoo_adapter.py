"""PettingZoo's parallel environments."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from gymnasium import spaces

from metacog import randomness
from metacog.errors import suggest_choice
from metacog.rl.games import Frame, GameSpec, sample_random_actions
from metacog.rl.spaces import detect_counts, to_scalar_reward

from .downsampling import DownsamplingConverter

ByAgent = Mapping[Any, Any]


def find_constructor(name: str) -> Callable[..., Any]:
    """The constructor of a registry id, a `ParallelEnv` subclass or a module's `parallel_env`, and of nothing else."""
    try:
        import pettingzoo
        from pettingzoo.env_registry.exceptions import PettingZooRegistryError
    except ImportError as error:
        raise ValueError(f"env: {name!r} needs PettingZoo 1.28 or later (pip install pettingzoo): {error}") from None
    if not all(map(str.isidentifier, parts := name.split("."))):
        try:
            return pettingzoo.spec("parallel", name).make
        except PettingZooRegistryError:
            hint = suggest_choice(name, pettingzoo.parallel_registry)
            raise ValueError(f"env: {name!r} is not in PettingZoo's parallel registry. {hint}") from None
    try:
        if "__main__" in parts[1:]:
            raise ImportError("importing a package's __main__ would run its program")
        found = getattr(importlib.import_module(".".join(parts[:-1])), parts[-1])
    except (ImportError, AttributeError) as error:
        raise ValueError(f"env: cannot import {name}: {error}") from None
    if parts[-1] != "parallel_env" and not (isinstance(found, type) and issubclass(found, pettingzoo.ParallelEnv)):
        raise ValueError(f"env: {name} is neither a PettingZoo ParallelEnv nor a module's parallel_env.")
    return found


def get_common_space(get_space: Callable[[Any], Any], agents: list[Any], kind: str) -> Any:
    """The space that every agent has, apart from the bounds of a `Box`. `kind` names it in the error."""
    first, *others = map(get_space, agents)
    for agent, other in zip(agents[1:], others, strict=True):
        are_boxes = isinstance(first, spaces.Box) and isinstance(other, spaces.Box)
        if (first.shape, first.dtype) != (other.shape, other.dtype) if are_boxes else first != other:
            raise ValueError(f"env: every player needs the same {kind}. {agents[0]} has {first}, and {agent} {other}.")
    return first


class PettingZooGame:
    """A `Game`. Its state is `env.state()` if there is a `state_space`, and otherwise all observations together.

    With `preprocess=False`, an action mask counts only if the observation space declares it. Without `observes`,
    frames have no state.
    """

    def __init__(
        self,
        make_env: Callable[..., Any],
        has_state: bool,
        preprocess: bool | None = None,
        renders: bool = False,
        observes: bool = True,
    ) -> None:
        from pettingzoo import ParallelEnv

        self.env = make_env(render_mode="rgb_array") if renders else make_env()
        self.has_state, self.preprocess, self.renders = has_state and observes, preprocess, renders
        try:
            if not isinstance(self.env, ParallelEnv):
                raise ValueError(f"env: expected a PettingZoo ParallelEnv, got a {type(self.env).__name__}.")
            self.read_spaces()
        except BaseException:
            self.close()
            raise

    def read_spaces(self) -> None:
        self.agents = list(self.env.possible_agents)
        self.action_space = get_common_space(self.env.action_space, self.agents, "discrete actions")
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"env: every player needs the same discrete actions, got {self.action_space}.")
        space = get_common_space(self.env.observation_space, self.agents, "observation space")
        self.observes_masks = isinstance(space, spaces.Dict) and set(space.keys()) == {"observation", "action_mask"}
        self.convert = DownsamplingConverter(space["observation"] if self.observes_masks else space, self.preprocess)
        state_space = getattr(self.env, "state_space", None) if self.has_state else None
        self.convert_state = None if state_space is None else DownsamplingConverter(state_space, self.preprocess)

    @cached_property
    def spec(self) -> GameSpec:
        """Reading it may play random episodes."""
        template, player_count = self.convert.template, len(self.agents)
        state = self.convert_state.template if self.convert_state else np.concatenate([template] * player_count, -1)
        has_counts = self.detect_counts(self.convert, "observations")
        flags = has_counts, self.detect_counts(self.convert_state, "state") if self.convert_state else has_counts
        action_count = int(self.action_space.n)
        return GameSpec(player_count, action_count, template, state if self.has_state else None, self.convert, flags)

    def detect_counts(self, converter: DownsamplingConverter, field: str) -> bool:
        """Whether the `field` of frames holds counts in a space of pixels."""
        samples = (getattr(frame, field) for frame in self.iter_random_frames())
        return self.preprocess is not False and detect_counts(converter.space, samples)

    def iter_random_frames(self) -> Iterator[Frame]:
        rng = np.random.default_rng(0)
        for seed in count():
            yield (frame := self.reset(seed))
            while frame.active.any():
                yield (frame := self.step(sample_random_actions(frame, int(self.action_space.n), rng)))

    def reset(self, seed: int) -> Frame:
        randomness.seed_all(seed)  # a game may use the global generators, whose state every simulator starts with
        observations, infos = self.env.reset(seed=seed)
        return self.create_frame(observations, {}, {}, {}, infos)

    def step(self, actions: np.ndarray) -> Frame:
        by_agent = dict(zip(self.agents, (actions + self.action_space.start).tolist(), strict=True))
        return self.create_frame(*self.env.step({agent: by_agent[agent] for agent in self.env.agents}))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def create_frame(
        self, observed: ByAgent, rewards: ByAgent, terminated: ByAgent, truncated: ByAgent, infos: ByAgent
    ) -> Frame:
        for agent in self.env.agents:
            if terminated.get(agent) or truncated.get(agent):
                raise ValueError(f"env: the episode of {agent} has ended, so it must be removed from `agents`.")
        mask_entries = observed if self.observes_masks else None if self.preprocess is False else infos
        if self.observes_masks:
            observed = {agent: value["observation"] for agent, value in observed.items()}
        convert = self.convert
        observations = np.array([convert(observed[a]) if a in observed else convert.template for a in self.agents])
        state = None
        if self.has_state:
            state = self.convert_state(self.env.state()) if self.convert_state else np.concatenate(observations, -1)
        return Frame(
            observations,
            None if state is None else np.array(state, order="C"),
            np.array([to_scalar_reward(rewards.get(agent, 0)) for agent in self.agents], np.float32),
            np.array([agent in self.env.agents for agent in self.agents]),
            np.array([bool(terminated.get(agent, False)) for agent in self.agents]),
            self.env.render() if self.renders else None,
            self.read_action_masks(mask_entries),
        )

    def read_action_masks(self, entries: ByAgent | None) -> np.ndarray | None:
        """The legal actions, from the key `action_mask` of each active agent's observation or info."""
        masks = None
        for agent in self.env.agents:
            entry = (entries or {}).get(agent)
            if isinstance(entry, Mapping) and (mask := entry.get("action_mask")) is not None:
                if np.shape(mask) != (self.action_space.n,) or not np.any(mask):
                    raise ValueError(
                        f"env: the action_mask of {agent} must allow at least one of {self.action_space.n} actions, "
                        f"got {mask!r}."
                    )
                masks = np.ones((len(self.agents), self.action_space.n), bool) if masks is None else masks
                masks[self.agents.index(agent)] = mask
        return masks
