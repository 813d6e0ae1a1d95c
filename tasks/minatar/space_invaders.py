"""Space Invaders: shoot waves of aliens, which descend one row at each side wall and shoot back.

Channels: cannon, alien, alien moving left, alien moving right, player's bullet, alien's bullet. Draws: sticky action.
A board is bool `(N, 100)`, indexed by `10 * y + x`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import FIRE, NOOP, create_field, create_range, decode_action

CHANNEL_COUNT, DRAW_COUNT = 6, 1
RELOAD_STEPS, ALIEN_SHOT_INTERVAL, MAX_MOVE_INTERVAL, MIN_MOVE_INTERVAL = 5, 10, 12, 6


class State(NamedTuple):
    last_action: Tensor
    cannon: Tensor
    reload_timer: Tensor
    alien_shot_timer: Tensor
    move_timer: Tensor
    move_interval: Tensor  # falls by 1 with each cleared wave
    direction: Tensor  # of the aliens: -1 or 1
    aliens: Tensor  # board
    bullets: Tensor  # board; row 9 is always empty
    alien_bullets: Tensor  # board


def create_wave(indices: Tensor, columns: Tensor) -> Tensor:
    """Return the board of a complete wave: rows 0 to 3, columns 2 to 7."""
    return (indices < 40) & (columns == columns.clamp(2, 7))


def create_state(uniforms: Tensor) -> State:
    indices = create_range(uniforms, 0, 100)
    return State(
        last_action=create_field(uniforms, NOOP, dtype=torch.int64),
        cannon=create_field(uniforms, 5),
        reload_timer=create_field(uniforms, 0),
        alien_shot_timer=create_field(uniforms, ALIEN_SHOT_INTERVAL),
        move_timer=create_field(uniforms, MAX_MOVE_INTERVAL),
        move_interval=create_field(uniforms, MAX_MOVE_INTERVAL),
        direction=create_field(uniforms, -1),
        aliens=create_wave(indices, indices % 10).repeat(uniforms.shape[0], 1),
        bullets=create_field(uniforms, False, 100, torch.bool),
        alien_bullets=create_field(uniforms, False, 100, torch.bool),
    )


def advance_state(state: State, action: Tensor, uniforms: Tensor) -> tuple[State, Tensor, Tensor]:
    action, dx, _ = decode_action(action, state.last_action, uniforms)
    indices = create_range(action, 0, 100)
    columns, cannon = indices % 10, (state.cannon + dx).clamp(0, 9)
    cannon_row, empty_row = columns[:10] == cannon, state.bullets[:, 90:]

    fires = (action == FIRE) & (state.reload_timer == 0)
    reload_timer = (state.reload_timer - 1).clamp(min=0).masked_fill(fires, RELOAD_STEPS - 1)
    bullets = torch.cat([state.bullets[:, 10:90], cannon_row & fires, empty_row], 1)
    alien_bullets = torch.cat([empty_row, state.alien_bullets[:, :90]], 1)

    moves, alien_count = state.move_timer == 0, state.aliens.sum(1, keepdim=True, dtype=torch.int16)
    move_timer = torch.where(moves, alien_count.minimum(state.move_interval), state.move_timer) - 1
    descends = moves & (state.aliens & (columns == 9 * (state.direction > 0))).any(1, keepdim=True)
    direction = torch.where(descends, -state.direction, state.direction)
    aliens = state.aliens.gather(1, ((indices - (direction * moves).masked_fill(descends, 10)) % 100).long())

    landed = state.aliens[:, 90:]
    terminated = (((landed | aliens[:, 90:] | alien_bullets[:, 90:]) & cannon_row) | (landed & descends)).any(1)

    # The shooter is the lowest alien of the column nearest to the cannon; the left column wins a tie.
    shoots = state.alien_shot_timer == 0
    alien_shot_timer = (state.alien_shot_timer - 1) % ALIEN_SHOT_INTERVAL
    distances = (400 * (columns - cannon) + 100).abs() - indices
    shooter = distances.where(aliens, 10_000).argmin(1, keepdim=True)
    alien_bullets = alien_bullets | ((indices == shooter) & shoots)

    hits = aliens & bullets
    reward = hits.sum(1, dtype=torch.float32)
    is_cleared = reward[:, None] == alien_count
    aliens, bullets = torch.where(is_cleared, create_wave(indices, columns), aliens ^ hits), bullets ^ hits
    move_interval = torch.add(state.move_interval, is_cleared, alpha=-1).clamp(min=MIN_MOVE_INTERVAL)
    timers = reload_timer, alien_shot_timer, move_timer, move_interval
    return State(action, cannon, *timers, direction, aliens, bullets, alien_bullets), reward, terminated


def render_state(state: State) -> Tensor:
    cannon, moving_left = create_range(state.cannon, -90, 10) == state.cannon, state.aliens & (state.direction < 0)
    channels = cannon, state.aliens, moving_left, state.aliens ^ moving_left, state.bullets, state.alien_bullets
    return torch.stack(channels, 2).unflatten(1, (10, 10))
