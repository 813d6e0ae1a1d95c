"""Runs a tensor game beside the `minatar` package, whose random generator is fed from the same uniform draws."""

import random
from collections import Counter
from types import SimpleNamespace

import minatar
import numpy as np
import torch

from metacog.tasks.minatar import TENSOR_GAMES


def scale_draw(uniform, count):
    """The integer in `range(count)` that a uniform draw selects, with float32 rounding."""
    return int(np.float32(uniform) * np.float32(count))


class ScriptedGenerator:
    """Replaces `RandomState`. Each call consumes one of `values`.

    A value for `randint` is a uniform draw, which is scaled to the range that the package requests.
    """

    def __init__(self, values):
        self.values = iter(values)

    def rand(self, size=None):
        return next(self.values)

    def randint(self, low, high=None, size=None):
        low, high = (0, low) if high is None else (low, high)
        value = next(self.values)
        return low + (scale_draw(value, high - low) if size is None else (value * (high - low)).astype(int))


def compute_midpoint(index, count):
    return (index + 0.5) / count


def translate_draws(name, game, draws):
    """Yields the values that the package's `game` requests in one step or reset, in the order of its requests."""
    if name == "asterix":
        direction, kind = divmod(scale_draw(draws[2], 6), 3)
        yield from (compute_midpoint(direction, 2), compute_midpoint(kind, 3), draws[1])
    elif name == "freeway":
        digits = np.array([scale_draw(draw, 10_000) // 10**power % 10 for draw in draws[1:] for power in range(4)])
        yield compute_midpoint(np.where(digits < 5, 4 - digits, digits - 5), 5)
        yield compute_midpoint(digits, 10)
    elif name == "seaquest":
        enemy, diver = (
            [compute_midpoint(*pair) for pair in ((choice // 24, 2), (choice % 3, 3), (choice % 8, 8))]
            for choice in (scale_draw(draw, 48) for draw in draws[1:])
        )
        yield from (enemy if game.e_spawn_timer == 0 else []) + diver[::2]
    else:
        yield from draws[1:]


def reset_reference(name, environment, draws):
    environment.env.random = ScriptedGenerator(translate_draws(name, environment.env, draws))
    environment.reset()
    environment.last_action = 0


def step_reference(name, environment, action, draws):
    environment.random = ScriptedGenerator(draws)
    environment.env.random = ScriptedGenerator(translate_draws(name, environment.env, draws))
    return environment.act(action)


def select_states(mask, first, second):
    return type(first)(*(torch.where(mask[:, None], *fields) for fields in zip(first, second, strict=True)))


class Scenario:
    """How the environments of a comparison are initialised and played, and which events they must reach.

    `index` identifies an environment, and `game` is the package's game object.
    """

    name = None
    expected_events = ()

    def __init__(self):
        self.random = random.Random(0)

    def inject_state(self, index, game, state):
        """Modifies `game` and row `index` of `state` alike, after a reset."""

    def restrict_draws(self, uniforms):
        """Modifies a step's `uniforms` in place."""

    def choose_action(self, index, game):
        return self.random.randrange(6)

    def detect_events(self, previous, game, reward):
        """Maps event names to whether they occurred in this step. `previous` is a shallow copy from before it."""
        return {}


def compare_rollouts(scenario, environment_count, step_count):
    """Asserts equal observations (terminal ones included), rewards and terminations, and returns event counts."""
    name, event_counts = scenario.name, Counter()
    game, generator = TENSOR_GAMES[name], torch.Generator().manual_seed(0)
    environments = [minatar.Environment(name) for _ in range(environment_count)]
    uniforms = torch.rand(environment_count, game.draw_count, generator=generator)
    state, terminated = game.create_state(uniforms), torch.ones(environment_count, dtype=torch.bool)

    def assert_equal_observations(indices):
        expected = np.stack([environments[index].state() for index in indices])
        differs = game.render_state(state).numpy()[indices] != expected
        assert not differs.any(), f"step {step}: differences at (environment, y, x, channel) {np.argwhere(differs)[:5]}"

    for step in range(step_count):
        if reset_indices := terminated.nonzero()[:, 0].tolist():
            state = select_states(terminated, game.create_state(uniforms), state)
            for index in reset_indices:
                reset_reference(name, environments[index], uniforms[index].tolist())
                scenario.inject_state(index, environments[index].env, state)
            assert_equal_observations(reset_indices)
        uniforms = torch.rand(environment_count, game.draw_count, generator=generator)
        scenario.restrict_draws(uniforms)
        actions, expected = [], []
        for index, (environment, draws) in enumerate(zip(environments, uniforms.tolist(), strict=True)):
            previous = SimpleNamespace(**vars(environment.env))
            actions.append(scenario.choose_action(index, environment.env))
            expected.append(step_reference(name, environment, actions[-1], draws))
            events = scenario.detect_events(previous, environment.env, expected[-1][0])
            event_counts.update(event for event, has_occurred in events.items() if has_occurred)
        state, rewards, terminated = game.advance_state(state, torch.tensor(actions), uniforms)
        assert list(zip(rewards.tolist(), terminated.tolist(), strict=True)) == expected, f"step {step}"
        assert_equal_observations(list(range(environment_count)))
    return event_counts
