"""Seaquest: shoot fish and submarines, collect divers, and surface before the oxygen runs out.

Channels: player's front, player's back, player's bullet, trail, enemy's bullet, fish, submarine, oxygen gauge, diver
gauge, diver. Draws: sticky action, enemy spawn, diver spawn.

No slot array can overflow. Each is a queue with the newest entry at index 0:
- Enemies shift by one slot in every step, so an index is an age. An enemy leaves in 10 moves, at most 6 steps apart.
- A submarine shoots every 11 steps, and its bullet leaves within 10, by the age of 54. It shares the submarine's index.
- The player's bullets are at least 5 steps apart and leave within 10. Divers are 30 steps apart and leave within 60.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .common import (
    ABSENT,
    FIRE,
    NOOP,
    create_edge_sprite,
    create_field,
    create_range,
    decode_action,
    encode_cell,
    is_off_board,
    render_sprites,
)

CHANNEL_COUNT, DRAW_COUNT = 10, 3
MAX_OXYGEN, OXYGEN_PER_CELL, MAX_DIVERS, RELOAD_STEPS = 200, 20, 6, 5
MAX_SPAWN_INTERVAL, ENEMY_SHOT_INTERVAL, ENEMY_SLOT_COUNT = 20, 11, 60
DIVER_SPAWN_INTERVAL, DIVER_MOVE_INTERVAL = 30, 6
NO_BULLET = ABSENT // 2  # differs from ABSENT, so that an empty bullet slot does not collide with an empty enemy slot


class State(NamedTuple):
    last_action: Tensor
    x: Tensor
    y: Tensor
    direction: Tensor  # -1 or 1
    oxygen: Tensor
    diver_count: Tensor  # int64, and unbounded below: surfacing with 6 leaves -1, and only 0 terminates
    spawn_delay: Tensor  # steps between enemy spawns, minus 1; falls from 19 to 0, by 1 with each surfacing
    spawn_timer: Tensor
    diver_timer: Tensor
    reload_timer: Tensor
    bullets: Tensor  # (N, 2) sprites
    divers: Tensor  # (N, 2) sprites
    enemies: Tensor  # (N, 60) sprites
    is_submarine: Tensor  # (N, 60)
    move_timers: Tensor  # (N, 60)
    enemy_bullets: Tensor  # (N, 60) sprites


def create_state(uniforms: Tensor) -> State:
    return State(
        last_action=create_field(uniforms, NOOP, dtype=torch.int64),
        x=create_field(uniforms, 5),
        y=create_field(uniforms, 0),
        direction=create_field(uniforms, -1),
        oxygen=create_field(uniforms, MAX_OXYGEN),
        diver_count=create_field(uniforms, 0, dtype=torch.int64),
        spawn_delay=create_field(uniforms, MAX_SPAWN_INTERVAL - 1),
        spawn_timer=create_field(uniforms, MAX_SPAWN_INTERVAL),
        diver_timer=create_field(uniforms, DIVER_SPAWN_INTERVAL),
        reload_timer=create_field(uniforms, 0),
        bullets=create_field(uniforms, NO_BULLET, 2),
        divers=create_field(uniforms, ABSENT, 2),
        enemies=create_field(uniforms, ABSENT, ENEMY_SLOT_COUNT),
        is_submarine=create_field(uniforms, False, ENEMY_SLOT_COUNT, torch.bool),
        move_timers=create_field(uniforms, 0, ENEMY_SLOT_COUNT),
        enemy_bullets=create_field(uniforms, ABSENT, ENEMY_SLOT_COUNT),
    )


def push_entry(queue: Tensor, entry: Tensor) -> Tensor:
    """Insert `entry` at index 0 of `queue`, and drop the last index."""
    return torch.cat([entry, queue[:, :-1]], 1)


def advance_divers(state: State, new_diver: Tensor, player: Tensor) -> tuple[Tensor, Tensor]:
    """Return `divers` and `diver_count`. With capacity for only one of two divers, the newer is collected."""
    divers = torch.where(state.diver_timer == 0, push_entry(state.divers, new_diver), state.divers)
    moved = divers + (state.diver_timer % DIVER_MOVE_INTERVAL == 1)
    moved_cells = moved.abs()
    collides = (divers.abs() == player) | (moved_cells == player)
    counts = state.diver_count + collides.cumsum(1)
    is_removed = (collides & (counts <= MAX_DIVERS)) | is_off_board(moved_cells)
    return moved.masked_fill(is_removed, ABSENT), counts[:, 1:].clamp(max=MAX_DIVERS)


def advance_state(state: State, action: Tensor, uniforms: Tensor) -> tuple[State, Tensor, Tensor]:
    action, dx, dy = decode_action(action, state.last_action, uniforms)
    x, y = (state.x + dx).clamp(0, 9), (state.y + dy).clamp(0, 8)
    player, direction = encode_cell(x, y), torch.where(dx.bool(), dx, state.direction)

    # Spawn. An enemy does not enter a row in which another moves in the opposite direction.
    choices = (uniforms[:, 1:] * 48).short()  # 2 directions × 8 rows × 3, of which 1 is a submarine
    new_enemy, new_diver = create_edge_sprite(choices % 8 + 1, choices >= 24).split(1, 1)
    is_opposed = ((state.enemies + new_enemy).abs() < 10).any(1, keepdim=True)
    is_due, move_delay = state.spawn_timer == 0, (state.spawn_delay // 2 - 4).clamp(min=2)
    spawn_timer = torch.where(is_due, state.spawn_delay, state.spawn_timer - 1)
    absent = create_field(uniforms, ABSENT)
    enemies = push_entry(state.enemies, torch.where(is_due > is_opposed, new_enemy, absent))
    is_submarine = push_entry(state.is_submarine, choices[:, :1] % 3 == 0)
    move_timers = push_entry(state.move_timers, move_delay)
    divers, diver_count = advance_divers(state, new_diver, player)
    diver_timer = (state.diver_timer - 1) % DIVER_SPAWN_INTERVAL

    # The player's bullets move; two never share a cell. Each hits one enemy: fish before submarines, the oldest first.
    fires = (action == FIRE) & (state.reload_timer == 0)
    reload_timer = (state.reload_timer - 1).clamp(min=0).masked_fill(fires, RELOAD_STEPS - 1)
    bullets = torch.where(fires, push_entry(state.bullets, player * direction), state.bullets) + 1
    bullets = bullets.masked_fill(is_off_board(bullets.abs()), NO_BULLET)
    ordinals = create_range(x, 1, ENEMY_SLOT_COUNT + 1)  # age + 1
    priorities = torch.add(ordinals, ~is_submarine, alpha=ENEMY_SLOT_COUNT)[:, None]
    highest = ((bullets.abs()[:, :, None] == enemies.abs()[:, None]) * priorities).amax(2)
    is_spent, is_destroyed = highest.bool(), (highest[:, :, None] == priorities).any(1)
    bullets, enemies = bullets.masked_fill(is_spent, NO_BULLET), torch.where(is_destroyed, absent, enemies)

    # Enemies move. Two never enter a cell in the same step: they share a direction, and are spawned at least 15 steps
    # apart while `move_delay` can still change. A submarine that enters a bullet's cell still shoots in that step.
    moves = move_timers == 0
    move_timers, moved = torch.where(moves, move_delay, move_timers - 1), enemies + moves
    moved_cells = moved.abs()
    collides = bullets.abs()[:, :, None] == moved_cells[:, None]
    is_entered, is_destroyed = collides.any(2), collides.any(1)
    shoots = is_submarine & (ordinals % ENEMY_SHOT_INTERVAL == 0)
    fired = torch.where(shoots, moved, push_entry(state.enemy_bullets, absent))
    enemy_bullets = fired + 1
    is_hit = (torch.cat([enemies, moved, fired, enemy_bullets], 1).abs() == player).any(1, keepdim=True)
    bullets = bullets.masked_fill(is_entered, NO_BULLET)
    enemies = torch.where(is_destroyed | is_off_board(moved_cells), absent, moved)

    # Surfacing costs one diver, refills the oxygen and raises the difficulty.
    is_submerged = y.bool()
    surfaces = state.y.bool() > is_submerged
    refills = surfaces & diver_count.bool()
    delivers = surfaces & (diver_count == MAX_DIVERS)
    reward = (state.oxygen // OXYGEN_PER_CELL * delivers)[:, 0] + (is_spent | is_entered).sum(1, dtype=torch.float32)
    terminated = (is_hit | (state.oxygen <= 0) | (surfaces ^ refills))[:, 0]
    oxygen = torch.add(state.oxygen, is_submerged, alpha=-1).masked_fill(refills, MAX_OXYGEN)
    diver_count = torch.add(diver_count * ~delivers, refills, alpha=-1)
    spawn_delay = torch.add(state.spawn_delay, refills, alpha=-1).clamp(min=0)

    scalars = action, x, y, direction, oxygen, diver_count, spawn_delay, spawn_timer, diver_timer, reload_timer
    return State(*scalars, bullets, divers, enemies, is_submarine, move_timers, enemy_bullets), reward, terminated


def render_state(state: State) -> Tensor:
    front, trails = encode_cell(state.x, state.y), torch.cat([state.enemies, state.divers], 1) - 1
    fish = state.enemies.masked_fill(state.is_submarine, ABSENT)
    submarines = state.enemies.where(state.is_submarine, ABSENT)
    player_channels = front, front - state.direction, state.bullets
    board = render_sprites(*player_channels, trails, state.enemy_bullets, fish, submarines, None, None, state.divers)
    board[:, 9, :, 7] = state.oxygen >= create_range(front, OXYGEN_PER_CELL, MAX_OXYGEN + 1, OXYGEN_PER_CELL)
    board[:, 9, :9, 8] = state.diver_count >= create_range(front, 9, 0, -1)
    return board
