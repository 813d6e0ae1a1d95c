"""Freeway: cross eight lanes of cars in column 4, as often as possible in 2,501 steps.

Channels: player, car, and one trail channel for each of the five car periods. Draws: sticky action, lanes 1 to 4,
lanes 5 to 8. Termination depends only on the step count, so a reset reuses the draws of a crossing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import NOOP, create_field, create_range, decode_action

CHANNEL_COUNT, DRAW_COUNT = 7, 3
EPISODE_LENGTH, PLAYER_PERIOD, PLAYER_X, START_Y = 2501, 3, 4, 9


class State(NamedTuple):
    last_action: Tensor
    y: Tensor
    step_count: Tensor
    ready_step: Tensor  # the first step at which the player can move again
    traffic_age: Tensor  # steps since `periods` was drawn
    periods: Tensor  # (N, 8): steps per move, 2 to 6, negated for a car that moves left
    car_x: Tensor  # (N, 8)


def sample_periods(uniforms: Tensor) -> Tensor:
    """Return `(N, 8)` signed periods, one from each of the first four decimal digits of draws 1 and 2."""
    digits = ((uniforms[:, 1:, None] * 10_000).short() // 10 ** create_range(uniforms, 0, 4) % 10).flatten(1)
    return torch.where(digits < 5, digits - 6, digits - 3)


def create_state(uniforms: Tensor) -> State:
    return State(
        last_action=create_field(uniforms, NOOP, dtype=torch.int64),
        y=create_field(uniforms, START_Y),
        step_count=create_field(uniforms, 0),
        ready_step=create_field(uniforms, PLAYER_PERIOD),
        traffic_age=create_field(uniforms, 0),
        periods=sample_periods(uniforms),
        car_x=create_field(uniforms, 0, 8),
    )


def advance_state(state: State, action: Tensor, uniforms: Tensor) -> tuple[State, Tensor, Tensor]:
    action, _, dy = decode_action(action, state.last_action, uniforms)
    dy = dy * (state.step_count >= state.ready_step)
    ready_step = torch.where(dy.bool(), state.step_count + PLAYER_PERIOD, state.ready_step)
    y, step_count = (state.y + dy).clamp(0, START_Y), state.step_count + 1

    has_crossed = y == 0
    periods = torch.where(has_crossed, sample_periods(uniforms), state.periods)
    traffic_age = (state.traffic_age + 1).masked_fill(has_crossed, 1)
    car_x = (state.car_x + periods.sign() * (traffic_age % periods == 0)) % 10

    collides = ((state.car_x == PLAYER_X) | (car_x == PLAYER_X)) & (y == create_range(y, 1, 9))
    y = y.masked_fill(has_crossed | collides.any(1, keepdim=True), START_Y)
    state = State(action, y, step_count, ready_step, traffic_age, periods, car_x)
    return state, has_crossed[:, 0].float(), step_count[:, 0] >= EPISODE_LENGTH


def render_state(state: State) -> Tensor:
    row_size = 10 * CHANNEL_COUNT
    lane_offsets = create_range(state.y, row_size, 9 * row_size, row_size)
    trail_x = (state.car_x - state.periods.sign()) % 10
    indices = [
        state.y * row_size + PLAYER_X * CHANNEL_COUNT,
        torch.add(lane_offsets + 1, state.car_x, alpha=CHANNEL_COUNT),
        torch.add(lane_offsets + state.periods.abs(), trail_x, alpha=CHANNEL_COUNT),  # the channel equals the period
    ]
    board = create_field(state.y, False, 10 * row_size, torch.bool)
    return board.scatter_(1, torch.cat(indices, 1).long(), True).unflatten(1, (10, 10, CHANNEL_COUNT))
