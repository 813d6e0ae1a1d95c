"""Asterix: collect gold and avoid enemies, which cross rows 1 to 8. A row holds at most one of them.

Channels: player, enemy, trail, gold. Draws: sticky action, spawn row, spawn direction and type.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import (
    ABSENT,
    NOOP,
    create_edge_sprite,
    create_field,
    create_range,
    decode_action,
    encode_cell,
    is_off_board,
    render_sprites,
)

CHANNEL_COUNT, DRAW_COUNT = 4, 3
STEPS_PER_LEVEL, MAX_LEVEL = 102, 9


class State(NamedTuple):
    last_action: Tensor
    x: Tensor
    y: Tensor
    ramp_step: Tensor  # saturates at MAX_LEVEL
    timers: Tensor  # (N, 2): steps until the next spawn, and until the next move
    sprites: Tensor  # (N, 8): one slot per row
    is_gold: Tensor  # (N, 8)


def create_state(uniforms: Tensor) -> State:
    return State(
        last_action=create_field(uniforms, NOOP, dtype=torch.int64),
        x=create_field(uniforms, 5),
        y=create_field(uniforms, 5),
        ramp_step=create_field(uniforms, 0),
        timers=create_range(uniforms, 10, 0, -5).repeat(uniforms.shape[0], 1),
        sprites=create_field(uniforms, ABSENT, 8),
        is_gold=create_field(uniforms, False, 8, torch.bool),
    )


def advance_state(state: State, action: Tensor, uniforms: Tensor) -> tuple[State, Tensor, Tensor]:
    action, dx, dy = decode_action(action, state.last_action, uniforms)
    x, y = (state.x + dx).clamp(0, 9), (state.y + dy).clamp(1, 8)

    # The intervals fall from 10 steps (spawn) and 5 steps (move) to 1 step, by 1 per level and per two levels.
    is_due, spawn_delay = state.timers == 0, MAX_LEVEL - state.ramp_step // STEPS_PER_LEVEL
    timers = torch.where(is_due, torch.cat([spawn_delay, spawn_delay // 2], 1), state.timers - 1)
    ramp_step = (state.ramp_step + 1).clamp(max=MAX_LEVEL * STEPS_PER_LEVEL)

    is_free = (state.sprites == ABSENT) & is_due[:, :1]
    free_counts = is_free.cumsum(1)
    spawns = is_free & (free_counts == (uniforms[:, 1:2] * free_counts[:, -1:]).long() + 1)
    choice = (uniforms[:, 2:] * 6).short()
    sprites = torch.where(spawns, create_edge_sprite(create_range(x, 1, 9), choice >= 3), state.sprites)
    is_gold = torch.where(spawns, choice % 3 == 0, state.is_gold)

    player, moved = encode_cell(x, y), sprites + is_due[:, 1:]
    moved_cells = moved.abs()
    collides = (sprites.abs() == player) | (moved_cells == player)
    is_collected = collides & is_gold
    sprites = moved.masked_fill(is_collected | is_off_board(moved_cells), ABSENT)
    reward, terminated = is_collected.sum(1, dtype=torch.float32), (collides ^ is_collected).any(1)
    return State(action, x, y, ramp_step, timers, sprites, is_gold), reward, terminated


def render_state(state: State) -> Tensor:
    enemies, gold = state.sprites.masked_fill(state.is_gold, ABSENT), state.sprites.where(state.is_gold, ABSENT)
    return render_sprites(encode_cell(state.x, state.y), enemies, state.sprites - 1, gold)
