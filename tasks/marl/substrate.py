"""Melting Pot's substrates. They are built only in simulator processes."""

import importlib.util
import sys
from typing import Any

import numpy as np

from metacog.components.kernels.simd import kernel
from metacog.errors import suggest_choice
from metacog.rl.games import Frame, GameSpec

TILE_PIXELS = 8


@kernel
def write_tile_means(pixels: np.ndarray, tiles: np.ndarray) -> None:
    """Write the rounded mean colour of each tile of `pixels` to the first three channels of `tiles`."""
    lines = pixels.reshape(len(pixels), -1)
    sums = np.empty(lines.shape[1], np.uint16)
    for row in range(len(tiles)):
        sums[:] = 0
        for line in lines[row * TILE_PIXELS : (row + 1) * TILE_PIXELS]:
            for index in range(len(sums)):
                sums[index] += line[index]
        for column, tile_sums in enumerate(sums.reshape(tiles.shape[1], TILE_PIXELS, 3)):
            for channel in range(3):
                total = TILE_PIXELS**2 // 2
                for offset in range(TILE_PIXELS):
                    total += tile_sums[offset, channel]
                tiles[row, column, channel] = total // TILE_PIXELS**2


def create_tiles(shape: tuple[int, ...], channel_count: int = 3) -> np.ndarray:
    """Zeros for the tiles of an image of `shape`."""
    return np.zeros((shape[0] // TILE_PIXELS, shape[1] // TILE_PIXELS, channel_count), np.uint8)


def average_tiles(pixels: np.ndarray) -> np.ndarray:
    """The rounded mean colour of each tile of an image of shape `(height, width, 3)`."""
    write_tile_means(np.ascontiguousarray(pixels), tiles := create_tiles(pixels.shape))
    return tiles


def add_location_observers(simulation: dict[str, Any]) -> None:
    """Give each avatar of a substrate's `simulation` settings the observation `POSITION`, as its debug mode does."""
    observer = {"component": "LocationObserver", "kwargs": {"objectIsAvatar": True}}
    for item in [*simulation.get("gameObjects", []), *simulation["prefabs"].values()]:
        names = {component["component"] for component in item["components"]}
        if "Avatar" in names and "LocationObserver" not in names:
            item["components"] = [*item["components"], observer]


class Substrate:
    """A `Game` of the substrate `name`. Players after the first `player_count` do nothing, and are in no frame.

    With `marks_positions`, the state has a fourth channel, which is each player's number on its tile and otherwise 0.
    A removed player keeps a position, and of two on one tile only the later is marked.
    Without `observes`, nothing is rendered, and frames have empty observations and no state.
    """

    def __init__(
        self,
        name: str,
        player_count: int | None,
        has_state: bool,
        marks_positions: bool = False,
        renders: bool = False,
        observes: bool = True,
    ) -> None:
        if "meltingpot" not in sys.modules:  # its __init__ imports TensorFlow and JAX, for bots that are not needed
            package: Any = importlib.util.find_spec("meltingpot")
            sys.modules["meltingpot"] = importlib.util.module_from_spec(package)
        from meltingpot.configs import substrates

        if name not in substrates.SUBSTRATES:
            hint = suggest_choice(name, sorted(substrates.SUBSTRATES), cutoff=0.4)
            raise ValueError(f"env: {name!r} is not a Melting Pot substrate. {hint}")
        self.config = substrates.get_config(name)
        self.roles = self.config.default_player_roles
        player_count = player_count or len(self.roles)
        if player_count > len(self.roles):
            raise ValueError(f"players: {name} has only {len(self.roles)}, got {player_count}.")
        specs = self.config.timestep_spec.observation
        observation = create_tiles(specs["RGB"].shape)
        state = create_tiles(specs["WORLD.RGB"].shape, 3 + marks_positions)
        action_count = len(self.config.action_set)
        self.spec = GameSpec(player_count, action_count, observation, state if has_state else None, average_tiles)
        numbers = range(1, player_count + 1)
        self.observation_keys, self.reward_keys, self.position_keys = (
            [f"{n}.{key}" for n in numbers] for key in ("RGB", "REWARD", "POSITION")
        )
        self.has_state, self.marks_positions = has_state and observes, marks_positions
        self.renders, self.observes = renders, observes
        self.lab: Any = None

    def create_settings(self) -> dict[str, Any]:
        """The argument of Melting Pot's builder."""
        settings = dict(self.config.lab2d_settings_builder(config=self.config, roles=self.roles))
        if self.marks_positions:
            add_location_observers(settings["simulation"])
        return settings

    def reset(self, seed: int) -> Frame:
        from meltingpot.utils.substrates.builder import builder

        self.close()
        settings = self.create_settings()
        env = builder(settings, env_seed=seed)
        env.reset()
        # The wrappers around `dmlab2d.Lab2d` would render every observation, and parse a dictionary of actions.
        self.lab, self.remaining_steps = env._env._env, settings["maxEpisodeLengthFrames"]
        names = [name.split(".") for name in self.lab.action_discrete_names()]
        rows = [
            [
                [action.get(key, 0) * (int(number) == player + 1) for number, key in names]
                for action in self.config.action_set
            ]
            for player in range(self.spec.player_count)
        ]
        self.action_table, self.players = np.array(rows, np.int32), np.arange(len(rows))
        return self.create_frame(is_done=False)

    def step(self, actions: np.ndarray) -> Frame:
        self.remaining_steps -= 1
        self.lab.act_discrete(self.action_table[self.players, actions].sum(0, dtype=np.int32))
        status, _ = self.lab.advance()
        return self.create_frame(is_done=status != type(status).RUNNING)

    def close(self) -> None:
        self.lab = None

    def create_state(self) -> np.ndarray:
        pixels = self.lab.observation("WORLD.RGB")
        write_tile_means(pixels, state := create_tiles(pixels.shape, 3 + self.marks_positions))
        for number, key in enumerate(self.position_keys if self.marks_positions else [], start=1):
            column, row = self.lab.observation(key).tolist()
            state[row % len(state), column % state.shape[1], 3] = number  # a removed player can leave a torus
        return state

    def create_frame(self, is_done: bool) -> Frame:
        observe, player_count = self.lab.observation, self.spec.player_count
        observations = np.empty((player_count, 0), np.uint8)
        if self.observes:
            observations = np.empty((player_count, *self.spec.observation_template.shape), np.uint8)
            for key, tiles in zip(self.observation_keys, observations, strict=True):
                write_tile_means(observe(key), tiles)
        return Frame(
            observations,
            self.create_state() if self.has_state else None,
            np.array(list(map(observe, self.reward_keys)), np.float32),
            np.full(player_count, not is_done),
            np.full(player_count, is_done and self.remaining_steps > 0),
            observe("WORLD.RGB") if self.renders else None,
        )
