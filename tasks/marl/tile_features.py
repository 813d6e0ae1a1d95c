"""Features of the states of `Substrate(marks_positions=True)`, of shape `(step_count, height, width, 4)`."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

BIN_COUNT = 1021  # a prime; a world has up to a few hundred features
NEIGHBOUR_RADIUS = 2
WINDOW_RADIUS = 3


def pack_colours(tiles: Tensor) -> Tensor:
    """One integer for the first three channels of each tile."""
    red, green, blue = tiles[..., :3].int().unbind(-1)
    return red << 16 | green << 8 | blue


def count_equal_neighbours(colours: Tensor) -> Tensor:
    """For each tile, how many of those within `NEIGHBOUR_RADIUS` have its colour, itself included."""
    (height, width), radius = colours.shape[1:], NEIGHBOUR_RADIUS
    padded, counts = F.pad(colours, (radius,) * 4, value=-1), torch.zeros_like(colours, dtype=torch.uint8)
    for row, column in product(range(2 * radius + 1), repeat=2):
        if (row - radius) ** 2 + (column - radius) ** 2 <= radius**2:
            counts += padded[:, row : row + height, column : column + width] == colours
    return counts


def hash_world_tiles(states: Tensor) -> Tensor:
    """Two bins for each tile, along dimension 1: of its colour, and of its colour with `count_equal_neighbours`."""
    colours = pack_colours(states)
    return (torch.stack([colours, colours + 37 * count_equal_neighbours(colours).int()], 1) % BIN_COUNT).long()


def hash_colours(tiles: Tensor) -> Tensor:
    """The bin of each tile's colour."""
    return (pack_colours(tiles) % BIN_COUNT).long()


def sum_near_players(values: Tensor, states: Tensor, player_count: int) -> Tensor:
    """The sum of `values` within `WINDOW_RADIUS` rows and columns of each player: `(step_count, player_count)`."""
    numbers, size = states[..., 3], 2 * WINDOW_RADIUS + 1
    steps, rows, columns = numbers.nonzero(as_tuple=True)
    windows = F.pad(values, (WINDOW_RADIUS,) * 4).unfold(1, size, 1).unfold(2, size, 1)
    sums = values.new_zeros(len(values), player_count)
    sums[steps, numbers[steps, rows, columns].long() - 1] = windows[steps, rows, columns].sum((1, 2))
    return sums
