"""Breakout: deflect a diagonally moving ball into three rows of bricks, which are restored once cleared.

Channels: paddle, ball, trail, brick. Draws: sticky action, initial side of the ball.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import NOOP, create_field, create_range, decode_action

CHANNEL_COUNT, DRAW_COUNT = 4, 2
FULL_WALL = 2**40 - 2**10  # rows 1 to 3
MAX_BIT = 62  # larger indices are clamped to this bit, which is never set


class State(NamedTuple):
    last_action: Tensor
    paddle: Tensor
    ball: Tensor  # (N, 2): x, y
    velocity: Tensor  # (N, 2): each -1 or 1
    trail: Tensor  # (N, 2): the ball's previous position
    bricks: Tensor  # int64 bit mask: bit 10 * y + x
    was_touching: Tensor  # a ball that touches bricks in consecutive steps breaks only the first


def create_state(uniforms: Tensor) -> State:
    starts_right = (uniforms[:, 1:] >= 0.5).short()
    ball = torch.cat([9 * starts_right, create_field(uniforms, 3)], 1)
    return State(
        last_action=create_field(uniforms, NOOP, dtype=torch.int64),
        paddle=create_field(uniforms, 4),
        ball=ball,
        velocity=(5 - ball).sign(),  # towards the centre
        trail=ball.clone(),
        bricks=create_field(uniforms, FULL_WALL, dtype=torch.int64),
        was_touching=create_field(uniforms, False, dtype=torch.bool),
    )


def advance_state(state: State, action: Tensor, uniforms: Tensor) -> tuple[State, Tensor, Tensor]:
    action, dx, _ = decode_action(action, state.last_action, uniforms)
    paddle, target = (state.paddle + dx).clamp(0, 9), (state.ball + state.velocity).clamp(0, 9)
    x, y = target.split(1, 1)

    bit_index = torch.add(x, y, alpha=10).clamp(max=MAX_BIT)
    is_touching = ((state.bricks >> bit_index) & 1).bool()
    breaks_brick, at_bottom = is_touching > state.was_touching, y == 9
    broken_count = breaks_brick.long()
    bricks = state.bricks - (broken_count << bit_index)
    bricks = bricks.masked_fill(at_bottom & (bricks == 0), FULL_WALL)

    # The paddle reverses dy if it is below the ball, and both dx and dy if it is diagonally ahead of it.
    is_below = paddle == state.ball[:, :1]
    is_returned = at_bottom & (is_below | (paddle == x))
    rebounds = breaks_brick | is_returned
    reverses = (target == state.ball) ^ torch.cat([is_returned > is_below, rebounds], 1)
    velocity = torch.where(reverses, -state.velocity, state.velocity)
    ball = torch.cat([x, torch.where(rebounds, state.ball[:, 1:], y)], 1)
    state = State(action, paddle, ball, velocity, state.ball.clone(), bricks, is_touching)
    return state, broken_count[:, 0].float(), (at_bottom ^ is_returned)[:, 0]


def render_state(state: State) -> Tensor:
    indices = create_range(state.ball, 0, 100)
    points = [state.paddle + 90, *(torch.add(xy[:, :1], xy[:, 1:], alpha=10) for xy in (state.ball, state.trail))]
    bricks = ((state.bricks >> indices.clamp(max=MAX_BIT)) & 1).bool()
    return torch.stack([*(indices == point for point in points), bricks], 2).unflatten(1, (10, 10))
