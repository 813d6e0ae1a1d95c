"""The interface of a multi-player environment."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


class GameSpec(NamedTuple):
    """The sizes of a game.

    Attributes:
        observation_template: Zeros with the shape and dtype of one player's observation in a `Frame`.
        state_template: The same for the global state, or None if frames omit it.
        convert_observation: Converts one of the underlying environment's observations to the template's form.
        has_counts: The result of `detect_counts` for the observations, and for the state.
    """

    player_count: int
    action_count: int
    observation_template: np.ndarray
    state_template: np.ndarray | None
    convert_observation: Callable[[Any], np.ndarray]
    has_counts: tuple[bool, bool] = False, False


class Frame(NamedTuple):
    """A game after a reset or a step. Every array but `state` and `image` has a row for each player.

    Attributes:
        active: Whether the player acts in the next step.
        terminated: Whether its episode has reached a terminal state. A player that is neither `active` nor
            `terminated` has been truncated, or has yet to enter.
        image: The rendering, if one was requested.
        action_masks: Whether each action is legal, or None if all are.
    """

    observations: np.ndarray
    state: np.ndarray | None
    rewards: np.ndarray
    active: np.ndarray
    terminated: np.ndarray
    image: np.ndarray | None
    action_masks: np.ndarray | None = None


def concatenate_frames(frames: list[Frame]) -> Frame:
    """The frames of several games, with each array joined along its first axis."""
    if len(frames) == 1:
        return frames[0]
    if masks := [frame.action_masks for frame in frames if frame.action_masks is not None]:
        all_legal = np.ones_like(masks[0])
        frames = [item._replace(action_masks=all_legal) if item.action_masks is None else item for item in frames]
    return Frame._make(None if parts[0] is None else np.concatenate(parts) for parts in zip(*frames, strict=True))


def repeat_final_frame(frame: Frame) -> Frame:
    """The next frame of a game that has ended, while it waits for the concurrent ones."""
    return frame._replace(rewards=0 * frame.rewards)


class Game(Protocol):
    """An environment in which every active player acts at each step."""

    @property
    def spec(self) -> GameSpec: ...

    def reset(self, seed: int) -> Frame: ...

    def step(self, actions: np.ndarray) -> Frame: ...

    def close(self) -> None: ...


def sample_random_actions(frame: Frame, action_count: int, rng: np.random.Generator) -> np.ndarray:
    """A uniformly distributed legal action for each player."""
    if frame.action_masks is None:
        return rng.integers(action_count, size=len(frame.active))
    return (frame.action_masks + rng.random(frame.action_masks.shape)).argmax(1)
