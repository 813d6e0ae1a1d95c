"""Each tensor game equals the `minatar` package step for step, and in distribution.

In each game's main scenario, every fourth environment starts from the unmodified initial state.
The others start from injected late states.
"""

import minatar
import numpy as np
import pytest
import torch
from minatar_reference import Scenario, compare_rollouts
from scipy.stats import chi2_contingency

from metacog.tasks.minatar import TENSOR_GAMES
from metacog.tasks.minatar.common import DOWN, FIRE, LEFT, NOOP, RIGHT, UP, encode_cell


def move_towards(x, target_x, default=NOOP):
    return default if x == target_x else LEFT if target_x < x else RIGHT


class AsterixScenario(Scenario):
    name = "asterix"
    expected_events = ("gold", "enemy", "spawn with no free row", "past the last level", *range(1, 10))

    def inject_state(self, index, game, state):
        if index % 4:
            state.ramp_step[index] = ramp_step = self.random.randrange(9 * 102)
            level = game.ramp_index = ramp_step // 102
            game.ramp_timer, game.spawn_speed, game.move_speed = 100 - ramp_step % 102, 10 - level, 5 - level // 2

    def choose_action(self, index, game):
        """A random action among those that do not end in an enemy's current or next cell."""
        enemies = [entity for entity in game.entities if entity and not entity[3]]
        unsafe = {(x + offset * (2 * is_right - 1), y) for x, y, is_right, _ in enemies for offset in (0, 1)}
        x, y = game.player_x, game.player_y
        cells = (x, y), (max(x - 1, 0), y), (x, max(y - 1, 1)), (min(x + 1, 9), y), (x, min(y + 1, 8)), (x, y)
        return self.random.choice([action for action, cell in enumerate(cells) if cell not in unsafe] or [NOOP])

    def detect_events(self, previous, game, reward):
        game.last_level_steps = (previous.ramp_index == 9) * (getattr(game, "last_level_steps", 0) + 1)
        return {
            "gold": reward,
            "enemy": game.terminal,
            "spawn with no free row": game.spawn_timer == 0 and all(game.entities),
            "past the last level": game.last_level_steps > 110,
            game.ramp_index: game.ramp_index > previous.ramp_index,
        }


class BreakoutScenario(Scenario):
    name = "breakout"
    expected_events = ("brick", "miss", "wall restored", "passes through a brick", "top corner", "edge hit", "flat hit")

    def inject_state(self, index, game, state):
        if index % 4:
            cells = self.random.sample(range(10, 40), self.random.choice([1, 2, 15]))
            game.brick_map[:] = np.isin(np.arange(100), cells).reshape(10, 10)
            state.bricks[index] = sum(1 << cell for cell in cells)

    def choose_action(self, index, game):
        if self.random.random() < 0.1:
            return self.random.randrange(6)
        return move_towards(game.pos, game.ball_x + index % 2 * (1 if game.ball_dir in (1, 2) else -1))

    def detect_events(self, previous, game, reward):
        is_returned = previous.ball_y == game.ball_y == 8
        return {
            "brick": reward,
            "miss": game.terminal,
            "wall restored": is_returned and game.brick_map.sum() == 30,
            "passes through a brick": previous.strike and game.strike,
            "top corner": (previous.ball_x, previous.ball_y) == (game.ball_x, game.ball_y) and game.ball_y == 0,
            "edge hit": is_returned and game.pos != previous.ball_x,
            "flat hit": is_returned and game.pos == previous.ball_x,
        }


class FreewayScenario(Scenario):
    name = "freeway"
    expected_events = ("crossing", "collision", "time limit", "moves down")

    def inject_state(self, index, game, state):
        if index % 4:
            elapsed = self.random.randrange(2500)
            game.terminate_timer -= elapsed
            state.step_count[index] += elapsed
            state.ready_step[index] += elapsed

    def choose_action(self, index, game):
        return UP if self.random.random() < 0.6 else self.random.randrange(6)

    def detect_events(self, previous, game, reward):
        return {
            "crossing": reward,
            "collision": game.pos > previous.pos + 1 and not reward,
            "time limit": game.terminal,
            "moves down": game.pos == previous.pos + 1 < 9,
        }


class SpaceInvadersScenario(Scenario):
    name = "space_invaders"
    expected_events = ("shot", "aliens hit the cannon", "aliens pass row 9", "one alien", *range(6, 13))

    def inject_state(self, index, game, state):
        if index % 4:
            top_row = self.random.randrange(7)
            cells = self.random.sample(range(10 * top_row, 10 * top_row + 30), self.random.choice([1, 2, 5, 20]))
            game.alien_map[:] = np.isin(np.arange(100), cells).reshape(10, 10)
            state.aliens[index] = torch.from_numpy(game.alien_map.flatten())
            state.move_interval[index] = game.enemy_move_interval = self.random.randint(6, 12)

    def choose_action(self, index, game):
        if game.e_bullet_map[7, game.pos] or game.e_bullet_map[8, game.pos]:
            return LEFT if game.pos > 4 else RIGHT
        return self.random.randrange(6) if index % 3 else FIRE

    def detect_events(self, previous, game, reward):
        alien_count = reward and game.alien_map.sum()  # after a hit
        return {
            "shot": game.terminal and game.e_bullet_map[9, game.pos],
            "aliens hit the cannon": game.terminal and game.alien_map[9, game.pos],
            "aliens pass row 9": game.alien_dir != previous.alien_dir and previous.alien_map[9].any(),
            "one alien": alien_count == 1,
            previous.enemy_move_interval: alien_count == 24,  # a wave is cleared at this interval
        }


class SeaquestScenario(Scenario):
    name = "seaquest"
    expected_events = (
        *("enemy hit", "diver collected", "diver ignored at capacity", "six divers delivered", "negative diver count"),
        *("surfaces without divers", "oxygen exhausted", "shot", "surfaces at the last level"),
        *range(1, 20),
    )

    def inject_state(self, index, game, state):
        if index % 4:
            self.inject_level(index, game, state, self.random.choice([*range(20), 19, 19, 19]))
            state.diver_count[index] = game.diver_count = self.random.choice([-1, 1, 4, 5, 6, 6])
            state.oxygen[index] = game.oxygen = self.random.randint(1, 200)

    def inject_level(self, index, game, state, level):
        game.ramp_index, game.e_spawn_speed, game.move_speed = level, 20 - level, max(2, 5 - level // 2)
        state.spawn_delay[index] = 19 - level

    def choose_action(self, index, game):
        if self.random.random() < 0.5:
            return self.random.randrange(6) if game.sub_y or index % 3 else NOOP
        if game.divers and index % 2:
            x, y, *_ = game.divers[0]
            return move_towards(game.sub_x, x, FIRE) if y == game.sub_y else UP if y < game.sub_y else DOWN
        return DOWN if game.sub_y == 1 and game.diver_count == 0 else FIRE

    def detect_events(self, previous, game, reward):
        player, surfaces = [game.sub_x, game.sub_y], previous.sub_y > game.sub_y == 0
        return {
            "enemy hit": reward and not surfaces,
            "diver collected": game.diver_count > previous.diver_count,
            "diver ignored at capacity": any(diver[:2] == player for diver in game.divers),
            "six divers delivered": surfaces and previous.diver_count == 6 and reward > 1,
            "negative diver count": game.diver_count < -1,
            "surfaces without divers": surfaces and previous.diver_count == 0,
            "oxygen exhausted": previous.oxygen == 0,
            "shot": any(bullet[:2] == player for bullet in game.e_bullets),
            "surfaces at the last level": surfaces and previous.ramp_index == 19,
            game.ramp_index: game.ramp_index > previous.ramp_index,
        }


class SharedCellScenario(SeaquestScenario):
    """Enemies enter row 1 from the left in almost every step, and the player shoots at them from the right."""

    expected_events = ("fish and submarine in one cell", "two fish in one cell", "two submarines in one cell")

    def inject_state(self, index, game, state):
        self.inject_level(index, game, state, 19 - index % 2)
        state.x[index], state.y[index] = game.sub_x, game.sub_y = self.random.randint(3, 8), 1
        game.surface = False

    def restrict_draws(self, uniforms):
        uniforms[:, 1] = ((uniforms[:, 1] * 3).floor() * 8 + 0.5) / 48  # choices 0, 8 and 16

    def choose_action(self, index, game):
        return self.random.choice([NOOP, FIRE])

    def detect_events(self, previous, game, reward):
        """Events count only in the cell that a bullet is about to enter."""
        targets = [[x - 1, y] for x, y, _ in game.f_bullets[:1]]
        fish, submarines = (sum(enemy[:2] in targets for enemy in group) for group in (game.e_fish, game.e_subs))
        return dict(zip(self.expected_events, (fish and submarines, fish > 1, submarines > 1), strict=True))


class SubmarineShotScenario(SeaquestScenario):
    """A submarine of age 9 is due to move and to shoot, and a bullet approaches it from one of several distances."""

    expected_events = ("shoots while destroyed", "destroyed before it shoots")

    def inject_state(self, index, game, state):
        bullet_x = 2 + index % 4
        game.e_subs, game.f_bullets = [[1, 3, True, 0, 0]], [[bullet_x, 3, False]]
        state.enemies[index, 9], state.is_submarine[index, 9] = encode_cell(torch.tensor(1), torch.tensor(3)), True
        state.bullets[index, 0] = -encode_cell(torch.tensor(bullet_x), torch.tensor(3))

    def detect_events(self, previous, game, reward):
        is_first_step = reward and previous.e_spawn_timer == 20
        return {
            "shoots while destroyed": is_first_step and game.e_bullets,
            "destroyed before it shoots": is_first_step and not game.e_bullets,
        }


class DiverCapacityScenario(SeaquestScenario):
    """The player waits with 4 or 5 divers in the cell where two opposite divers meet."""

    expected_events = ("both collected", "one of two collected")

    def inject_state(self, index, game, state):
        state.x[index], state.y[index] = game.sub_x, game.sub_y = 2, 1
        state.diver_count[index] = game.diver_count = 4 + index % 2
        game.surface = False

    def restrict_draws(self, uniforms):
        uniforms[:, 1], uniforms[:, 2] = 0.99, uniforms[:, 2].round() * 0.5  # enemies in row 8, divers in row 1

    def choose_action(self, index, game):
        return NOOP

    def detect_events(self, previous, game, reward):
        collected_count = game.diver_count - previous.diver_count
        return {
            "both collected": collected_count == 2,
            "one of two collected": collected_count == 1 and any(diver[:2] == [2, 1] for diver in game.divers),
        }


class SlotBoundScenario(SeaquestScenario):
    """At every level, no spawn is blocked, every enemy is a submarine, and bullets cross the whole of row 0."""

    expected_events = ("29 enemies", "2 bullets", "2 divers")

    def inject_state(self, index, game, state):
        self.inject_level(index, game, state, index)
        state.x[index] = game.sub_x = 8

    def restrict_draws(self, uniforms):
        uniforms[:, 1] = ((uniforms[:, 1] * 8).floor() * 3 + 0.5) / 48  # choices 0, 3, ..., 21

    def choose_action(self, index, game):
        return FIRE

    def detect_events(self, previous, game, reward):
        counts = len(game.e_subs) == 29, len(game.f_bullets) == 2, len(game.divers) == 2
        return dict(zip(self.expected_events, counts, strict=True))


@pytest.mark.parametrize(
    ("scenario_class", "environment_count", "step_count"),
    [
        (AsterixScenario, 200, 500),
        (BreakoutScenario, 200, 500),
        (FreewayScenario, 200, 500),
        (SpaceInvadersScenario, 200, 500),
        (SeaquestScenario, 200, 500),
        (SharedCellScenario, 60, 150),
        (SubmarineShotScenario, 4, 12),
        (DiverCapacityScenario, 40, 100),
        (SlotBoundScenario, 20, 150),
    ],
)
def test_rollouts_equal_the_package(scenario_class, environment_count, step_count):
    event_counts = compare_rollouts(scenario_class(), environment_count, step_count)
    assert [event for event in scenario_class.expected_events if not event_counts[event]] == []


@pytest.mark.parametrize("name", TENSOR_GAMES)
def test_draws_have_the_distribution_of_the_package(name):
    """Compares the observations after a reset and one step, in which spawns are due and the action may stick."""
    game, generator, sample_count = TENSOR_GAMES[name], torch.Generator().manual_seed(0), 5000
    state = game.create_state(torch.rand(sample_count, game.draw_count, generator=generator))
    for field in {"timers", "spawn_timer", "diver_timer", "ready_step"} & set(state._fields):
        getattr(state, field)[:, 0] = 0
    action = UP if name == "freeway" else LEFT
    uniforms = torch.rand(sample_count, game.draw_count, generator=generator)
    actual = game.render_state(game.advance_state(state, torch.full((sample_count,), action), uniforms)[0]).numpy()

    environment, expected = minatar.Environment(name), []
    environment.seed(0)
    for _ in range(sample_count):
        environment.reset()
        environment.last_action = environment.env.spawn_timer = 0
        environment.env.e_spawn_timer = environment.env.d_spawn_timer = 0
        if name == "freeway":
            environment.env.move_timer = 0
        environment.act(action)
        expected.append(environment.state())

    observations = np.concatenate([actual, expected])
    if name == "freeway":  # 10⁸ joint outcomes are too many: compare adjacent lanes, and the player
        views = [observations[:, y : y + 2, :, 1:] for y in range(1, 8)] + [observations[..., 0]]
    elif name == "seaquest":  # the player, the enemy, the diver, and the last two jointly
        views = [observations[..., channels] for channels in ([0], [5, 6], [9], [5, 6, 9])]
    else:
        views = [observations]
    for view in views:
        categories = {}
        outcomes = [categories.setdefault(observation.tobytes(), len(categories)) for observation in view]
        table = [np.bincount(half, minlength=len(categories)) for half in np.reshape(outcomes, (2, -1))]
        assert len(categories) > 1
        assert chi2_contingency(table).pvalue > 0.001
