"""The environments that an agent may be given by name: MinAtar's games, and Gymnasium's registry."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from metacog.rl.environments import EnvironmentSpec
from metacog.rl.registry import make_registered
from metacog.rl.spaces import ObservationConverter, detect_counts
from metacog.tasks.minatar import TENSOR_GAMES

GAMES = tuple(TENSOR_GAMES)
GRID_SIDE, ACTION_COUNT = 10, 6
MINATAR_IDS = {
    f"MinAtar/{game.title().replace('_', '')}-v{version}": (game, version == 1) for game in GAMES for version in (0, 1)
}
CHANNEL_COLOURS = np.array(
    [
        *[(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (86, 180, 233)],
        *[(213, 94, 0), (240, 228, 66), (140, 107, 177), (200, 200, 200), (166, 118, 29)],
    ],
    np.uint8,
)


class MinAtar(gym.Env[np.ndarray, int]):
    """A game with all six actions, or its minimal set. MinAtar's own wrapper keeps a sticky action across `reset`."""

    def __init__(self, game: str, has_minimal_actions: bool = False) -> None:
        from minatar import Environment  # it imports seaborn, which takes a second

        self.game = Environment(game)
        self.actions = self.game.minimal_action_set() if has_minimal_actions else range(self.game.num_actions())
        self.observation_space = gym.spaces.Box(0, 1, tuple(self.game.state_shape()), bool)
        self.action_space: Any = gym.spaces.Discrete(len(self.actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.seed(seed)
        self.game.reset()
        self.game.last_action = 0
        return self.game.state(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, terminated = self.game.act(self.actions[action])
        return self.game.state(), reward, terminated, False, {}

    def render(self) -> Any:
        return render_grid(self.game.state())


def render_grid(state: np.ndarray) -> np.ndarray:
    """The RGB image of a MinAtar observation. A cell has the colour of its last channel."""
    top = (state * np.arange(state.shape[2])).max(2)
    return CHANNEL_COLOURS[top] * state.any(2, keepdims=True)


def make_environment(name: str, **options: Any) -> gym.Env[Any, Any]:
    """A game of the `minatar` package, or a registered Gymnasium environment, by its id."""
    if name in MINATAR_IDS:
        return MinAtar(*MINATAR_IDS[name])
    return make_registered(name, *GAMES, *MINATAR_IDS, **options)


def iter_random_observations(env: gym.Env[Any, Any]) -> Iterator[Any]:
    """Endless random play, from a fixed seed."""
    action_space = deepcopy(env.action_space)
    action_space.seed(0)
    yield env.reset(seed=0)[0]
    while True:
        observation, _, terminated, truncated, _ = env.step(action_space.sample())
        yield observation
        if terminated or truncated:
            yield env.reset()[0]


def inspect_environment(name: str, preprocess: bool | None) -> EnvironmentSpec:
    """The spec of a tensor game by its name, or of any other environment by its id."""
    if game := TENSOR_GAMES.get(name.lower().replace("-", "_").replace(" ", "_")):
        convert = ObservationConverter(gym.spaces.Box(0, 1, (GRID_SIDE, GRID_SIDE, game.channel_count), bool))
        return EnvironmentSpec(game, convert, convert.template, ACTION_COUNT)
    with closing((create := partial(make_environment, name))()) as env:
        if not isinstance(env.action_space, gym.spaces.Discrete):
            raise ValueError(f"env: {name} has the actions {env.action_space}, and DQN needs discrete ones.")
        convert = ObservationConverter(env.observation_space, preprocess)
        has_counts = preprocess is not False and detect_counts(convert.space, iter_random_observations(env))
        is_indexable = convert.template.dtype not in (np.uint16, np.uint32, np.uint64)  # `index_copy_` refuses these
        template = convert.template if is_indexable else convert.template.astype(np.float32)
        return EnvironmentSpec(create, convert, template, int(env.action_space.n), has_counts)


def create_specs(names: Sequence[str], preprocess: bool | None = None) -> dict[str, EnvironmentSpec]:
    """Each environment's spec, all with the template of the one with most channels."""
    specs = {name: inspect_environment(name, preprocess) for name in names}
    if len({(spec.template.shape[:-1], spec.template.dtype, spec.action_count) for spec in specs.values()}) > 1:
        descriptions = "; ".join(
            f"{name} has {spec.action_count} actions and {spec.template.dtype} observations of shape "
            f"{spec.template.shape}"
            for name, spec in specs.items()
        )
        raise ValueError(f"envs: {descriptions}. Only the last dimension may differ.")
    template = max((spec.template for spec in specs.values()), key=np.size)
    has_counts = all(spec.has_counts for spec in specs.values())
    return {name: spec._replace(template=template, has_counts=has_counts) for name, spec in specs.items()}
