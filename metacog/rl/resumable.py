"""Resuming an environment from plain data, without serialising the environment itself."""

import struct
import zlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .spaces import to_scalar_reward

RESTART_NOTE = (
    "Training resumed in new episodes, so it differs from an uninterrupted run: the environment did not repeat "
    "from its seed and actions, or the checkpoint has no log of them."
)


class ResumableEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Logs the seed and actions, so that a new instance of the environment can be brought to the same state.

    The log starts at the latest seeded `reset`, since an unseeded one continues generators that only the
    environment can see. It takes one byte a step for up to 256 discrete actions. Rewards are returned as scalars.

    Args:
        env: An environment whose actions are numbers or arrays.

    Example:
        >>> env, resumed = (ResumableEnv(gym.make("CartPole-v1")) for _ in range(2))
        >>> _ = env.reset(seed=0), env.step(1), env.reset(), env.step(0)
        >>> resumed.load_state_dict(env.state_dict())
        True
        >>> bool((resumed.step(1)[0] == env.step(1)[0]).all())
        True
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        space: Any = env.action_space
        self.is_discrete = isinstance(space, gym.spaces.Discrete)
        self.is_composite = env.observation_space.shape is None
        self.has_byte_actions = self.is_discrete and 0 <= int(space.start) <= 256 - int(space.n)
        self.action_dtype = np.uint8 if self.has_byte_actions else space.dtype
        self.observation: Any = None
        """The latest observation."""
        self._clear_log(None)

    def _clear_log(self, seed: int | None) -> None:
        self.initial_seed, self.checksum = seed, 0
        self.action_bytes = bytearray()
        self.episode_lengths: list[int] = []

    def _record_observation(self, observation: Any, outcome: bytes = b"") -> None:
        values = gym.spaces.flatten(self.observation_space, observation) if self.is_composite else observation
        self.observation, self.checksum = observation, zlib.crc32(np.asarray(values).tobytes() + outcome, self.checksum)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._clear_log(seed)
        self.episode_lengths.append(0)
        self._record_observation(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        # The environment gets exactly the value and type that a replay would give it.
        if self.has_byte_actions:
            self.action_bytes.append(action := int(action))
        else:
            self.action_bytes += (values := np.array(action, self.action_dtype)).tobytes()
            action = int(action) if self.is_discrete else values
        self.episode_lengths[-1] += 1
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = to_scalar_reward(reward)
        self._record_observation(observation, struct.pack("d??", reward, terminated, truncated))
        return observation, reward, terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        """The log, in types that load with `weights_only=True`."""
        return {
            "seed": self.initial_seed,
            "actions": torch.from_numpy(np.array(self.action_bytes, np.uint8)),
            "episode_lengths": torch.tensor(self.episode_lengths, dtype=torch.int32),
            "checksum": self.checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay a log, and return whether every observation and reward repeated. If not, call `reset` next."""
        shape = self.action_space.shape or ()
        actions = iter(np.frombuffer(state["actions"].cpu().numpy().tobytes(), self.action_dtype).reshape(-1, *shape))
        for episode, length in enumerate(state["episode_lengths"].tolist()):
            self.reset(seed=None if episode else state["seed"])
            for index in range(length):
                if any(self.step(next(actions))[2:4]) and index < length - 1:
                    return False  # a step after the end of an episode is undefined
        return self.checksum == state["checksum"]
