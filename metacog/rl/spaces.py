"""From an environment's observations and rewards to the arrays that networks and buffers take."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from metacog.randomness import use_seed

MAX_COUNT = 31
"""Bytes that never exceed this are counts or flags, and are not scaled like pixels."""

MAX_COUNT_GRID_SIDE = 32
"""A larger image is a screen, and holds pixels however dark it is."""

MAX_ONE_HOT_SIZE = 65_536
SAMPLE_COUNT = 1000


class ObservationConverter:
    """Converts the observations of one space to the shape and dtype of `template`.

    | space | template |
    |---|---|
    | `Discrete`, `MultiDiscrete` | float32, with a one-hot segment for each variable |
    | `Box` of bytes (uint8 up to 255), or of bool | the same dtype |
    | any other `Box`, `MultiBinary` | float32, so that floats from an integer space are not truncated |

    An image of shape `(channels, height, width)` becomes `(height, width, channels)`.

    Args:
        space: The observation space.
        preprocess: If False, an array keeps its declared order of axes, and an integer space truncates its values.

    Example:
        >>> ObservationConverter(gym.spaces.MultiDiscrete([2, 3]))([1, 0])
        array([0., 1., 1., 0., 0.], dtype=float32)
        >>> ObservationConverter(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)).template.shape
        (84, 84, 4)
    """

    def __init__(self, space: Any, preprocess: bool | None = None) -> None:
        self.space = space
        self.is_categorical = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        if not (self.is_categorical or isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary)):
            raise ValueError(
                f"env: the observation space must be Box, MultiBinary, Discrete or MultiDiscrete, got {space}. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
        shape = (gym.spaces.flatdim(space),) if self.is_categorical else space.shape or (1,)
        if self.is_categorical and shape[0] > MAX_ONE_HOT_SIZE:
            raise ValueError(f"env: {space} needs {shape[0]:,} one-hot inputs, and the limit is {MAX_ONE_HOT_SIZE:,}.")
        self.space_shape, self.is_channel_first = shape, preprocess is not False and is_channel_first(shape)
        keeps_dtype = preprocess is False and not self.is_categorical and space.dtype != np.uint8
        dtype = space.dtype if keeps_dtype or space.dtype == bool or declares_pixels(space) else np.float32
        self.template = np.zeros((*shape[1:], shape[0]) if self.is_channel_first else shape, dtype)

    def __call__(self, observation: Any) -> np.ndarray:
        """The converted observation, which may share memory with the argument."""
        if self.is_categorical:
            values = np.reshape(observation, self.space.shape).astype(self.space.dtype)
            if not (self.space.contains(values) and np.array_equal(values.ravel(), np.ravel(observation))):
                raise ValueError(f"env: the observation {observation!r} is outside its space {self.space}.")
            return np.asarray(gym.spaces.flatten(self.space, values), np.float32)
        values = np.asarray(observation)
        if values.dtype != self.template.dtype:
            values = self._cast_values(values)
        if values.shape != self.space_shape:
            if values.squeeze().shape != tuple(size for size in self.space_shape if size != 1):
                raise ValueError(f"env: an observation has the shape {values.shape}, and its space {self.space.shape}.")
            values = values.reshape(self.space_shape)
        return values.transpose(1, 2, 0) if self.is_channel_first else values

    def _cast_values(self, values: np.ndarray) -> np.ndarray:
        """Pixels may lose a fraction, but no value may overflow or turn into a flag."""
        cast = values.astype(self.template.dtype)
        if cast.dtype.kind != "f" and (cast != (values if cast.dtype == bool else np.trunc(values))).any():
            raise ValueError(
                f"env: an observation has {values.dtype} values from {values.min()} to {values.max()}, which its "
                f"space's dtype {self.space.dtype} cannot hold."
            )
        return cast


def is_channel_first(shape: Sequence[int]) -> bool:
    """Whether the first of three axes is the shortest, and the last two are more nearly square than the first two."""
    return len(shape) == 3 and shape[0] < min(shape[1:]) and shape[1] * min(shape[1:]) > shape[0] * max(shape[1:])


def declares_pixels(space: Any) -> bool:
    """Whether `space` is a `Box` of bytes up to 255. Many environments declare that for flags or small counts."""
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


def detect_counts(space: Any, samples: Iterable[Any]) -> bool:
    """Whether `space` declares pixels but holds counts: some bytes above 0, and none above `MAX_COUNT`.

    Args:
        space: An observation space.
        samples: Observations from random play. Only as many are read as the decision needs.

    Example:
        >>> [detect_counts(gym.spaces.Box(0, 255, (side, side), np.uint8), [np.eye(side)]) for side in (7, 84)]
        [True, False]
    """
    if not declares_pixels(space) or sum(side > MAX_COUNT_GRID_SIDE for side in space.shape) >= 2:
        return False
    maximum = 0
    with use_seed(0), suppress(Exception):  # training raises an environment's own errors
        for sample in islice(samples, SAMPLE_COUNT):
            if (maximum := max(maximum, int(np.max(sample)))) > MAX_COUNT:
                break
    return 0 < maximum <= MAX_COUNT


class ByteInputModule(nn.Module):
    """A module that scales bytes as pixels, unless it has the buffer `has_counts`.

    Loading a `state_dict` adds or removes that buffer, so weights keep the scale that they were trained with.
    """

    has_counts: Tensor | None

    def __init__(self, has_counts: bool) -> None:
        super().__init__()
        self.register_buffer("has_counts", torch.ones(()) if has_counts else None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.get(f"{prefix}has_counts")
        self.has_counts = None if saved is None else next(self.parameters()).new_ones(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def to_floats(observations: Tensor) -> Tensor:
    """A network's input: pixels are scaled to [0, 1], and other dtypes keep their values."""
    return observations / 255 if observations.dtype == torch.uint8 else observations.float()


def to_scalar_reward(reward: Any) -> float:
    """A number, or an array with one element, as a float.

    Example:
        >>> to_scalar_reward(np.ones(1))
        1.0
    """
    if isinstance(reward, (float, int)):
        return reward
    values = np.asarray(reward)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"env: a reward must be one number, got {reward!r} with the shape {values.shape}.")
    return float(values.item())
