"""Episodes of `Substrate` and of Melting Pot's own builder, from the same seed and actions."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from metacog.tasks.marl.substrate import Substrate

# LuaJIT iterates over a table in an order that differs between its states, which is why episodes do not repeat.
SORTED_LEVEL = """
local function isBefore(a, b) return type(a) == type(b) and a < b or type(a) < type(b) end
function pairs(values)
  local keys, index = {}, 0
  for key in next, values do keys[#keys + 1] = key end
  table.sort(keys, isBefore)
  return function() index = index + 1; return keys[index], rawget(values, keys[index]) end
end
package.path = 'DIRECTORY/?.lua;' .. package.path
return dofile('DIRECTORY/init.lua')
"""


class RepeatableSubstrate(Substrate):
    """Its level is loaded through `SORTED_LEVEL`, which is written below `directory`."""

    def __init__(self, name, directory, layout=None):
        super().__init__(name, None, has_state=True)
        self.directory, self.layout = directory, layout

    def create_settings(self):
        settings = super().create_settings()
        level = Path(sys.modules["meltingpot"].__path__[0], "lua/levels", settings["levelName"])
        (script := self.directory / "init.lua").write_text(SORTED_LEVEL.replace("DIRECTORY", str(level)))
        settings["simulation"]["map"] = self.layout or settings["simulation"]["map"]
        return settings | {"levelName": str(script)}


def compare_episodes(game, step_count, seed=1):
    """Assert that all observations and rewards are equal, and return the sum of the rewards."""
    from meltingpot.utils.substrates.builder import builder

    settings, rng, total = game.create_settings(), np.random.default_rng(seed), 0.0
    reference = builder(settings, env_seed=seed)
    frame, timestep = game.reset(seed), reference.reset()
    for _ in range(step_count):
        actions = rng.integers(game.spec.action_count, size=game.spec.player_count)
        rows = enumerate((game.config.action_set[action] for action in actions), start=1)
        timestep = reference.step({f"{number}.{key}": value for number, row in rows for key, value in row.items()})
        frame, values = game.step(actions), timestep.observation
        for key, tiles in zip(["WORLD.RGB", *game.observation_keys], [frame.state, *frame.observations], strict=True):
            assert np.array_equal(game.lab.observation(key), values[key])
            assert np.array_equal(tiles, Image.fromarray(values[key]).reduce(8))
        assert np.array_equal(frame.rewards, np.float32([values[key] for key in game.reward_keys]))
        assert frame.active.any() != timestep.last()
        total += frame.rewards.sum()
    return total
