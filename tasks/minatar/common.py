"""Action decoding, state allocation, and the sprite encoding of Asterix and Seaquest.

A per-environment scalar has shape `(N, 1)`, so that it broadcasts over slots. Integers are int16 unless stated.

A *cell* is `(y + 1) * ROW_STRIDE + x`, and is on the board if `cell % ROW_STRIDE < 10`. A *sprite* is `+cell` if it
faces right and `-cell` if it faces left, so `sprite + 1` is its next position and `sprite - 1` its trail.
"""

import torch
from torch import Tensor

NOOP, LEFT, UP, RIGHT, DOWN, FIRE = range(6)
STICKY_PROBABILITY = 0.1
ROW_STRIDE = 128
ABSENT = 32  # the sprite of an empty slot; it stays off the board for 95 increments


def create_field(uniforms: Tensor, value: int, width: int = 1, dtype: torch.dtype = torch.int16) -> Tensor:
    """Return `(N, width)` filled with `value`, on the device of `uniforms`."""
    return uniforms.new_full((uniforms.shape[0], width), value, dtype=dtype)


def create_range(reference: Tensor, start: int, stop: int, step: int = 1) -> Tensor:
    """Return `range(start, stop, step)` as int16, on the device of `reference`."""
    return torch.arange(start, stop, step, dtype=torch.int16, device=reference.device)


def decode_action(action: Tensor, last_action: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the executed action (int64), `dx` and `dy`. It is `last_action` if draw 0 is below STICKY_PROBABILITY."""
    action = torch.where(uniforms[:, :1] < STICKY_PROBABILITY, last_action, action[:, None])
    one_hot = (action == create_range(action, LEFT, FIRE)).short()
    displacement = one_hot[:, 2:] - one_hot[:, :2]  # (RIGHT - LEFT, DOWN - UP)
    return action, displacement[:, :1], displacement[:, 1:]


def encode_cell(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y + 1, alpha=ROW_STRIDE)


def create_edge_sprite(y: Tensor, faces_left: Tensor) -> Tensor:
    """Return a sprite that enters row `y`: at x = 9 where `faces_left`, else at x = 0."""
    left_edge = (y + 1) * ROW_STRIDE
    return torch.where(faces_left, -9 - left_edge, left_edge)


def is_off_board(cells: Tensor) -> Tensor:
    return cells % ROW_STRIDE >= 10


def render_sprites(*channels: Tensor | None) -> Tensor:
    """Return bool `(N, 10, 10, len(channels))` from each channel's `(N, slot_count)` sprites; None is left empty."""
    groups = {channel: sprites for channel, sprites in enumerate(channels) if sprites is not None}
    cells = torch.cat(list(groups.values()), 1).abs()
    x = cells % ROW_STRIDE
    indices = (torch.add(x, cells // ROW_STRIDE, alpha=10) * (x < 10)).long()  # off-board sprites go to row y = -1
    canvas = cells.new_zeros((cells.shape[0], 110, len(channels)), dtype=torch.bool)
    for channel, index in zip(groups, indices.split([group.shape[1] for group in groups.values()], 1), strict=True):
        canvas[..., channel].scatter_(1, index, True)
    return canvas[:, 10:].unflatten(1, (10, 10)).contiguous()
