"""Dropout masks as a pure function of one random key a row.

A backward pass can draw them again instead of storing them, and PyTorch's generator, which supplies the
keys, remains the only random state.
"""

from typing import Any

import numpy as np
from numba import float32, uint32, uint64
from numpy.typing import NDArray

from .simd import inlined, kernel

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@inlined
def list_nonzero(values: Floats, indices: Any) -> Any:
    """The indices of the nonzero `values`, NaN included, as a view of the workspace `indices`."""
    count = 0
    for index in range(len(values)):
        indices[uint32(count)] = index
        count += values[index] != 0
    return indices[:count]


@inlined
def generate_word(key: int, index: int) -> Any:
    """The `index`-th output of the SplitMix64 generator seeded with `key`."""
    z = uint64(key) + uint64(index) * uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return z ^ (z >> uint64(31))


@inlined
def draw_dropped_ticks(key: int, unit: int, first_tick: int, tick_count: int, p: float) -> Any:
    """A word whose bit i is set, with probability p, when `unit` is dropped at tick `first_tick + i`.

    Sixty-four uniform numbers are compared with p at once, a binary digit at a time, until all are decided.
    """
    undecided = ~uint64(0) >> uint64(max(0, first_tick + 64 - tick_count))
    digits, index = uint64(np.int64(p * 2.0**32)) << uint64(32), (unit << 32) + first_tick
    if p == 0.5:
        return generate_word(key, index) & undecided
    dropped = uint64(0)
    while undecided and digits:
        for _ in range(8):  # a fixed count, since a mispredicted exit costs more than the unused words
            differs = generate_word(key, index) & undecided
            dropped |= differs * (digits >> uint64(63))
            undecided ^= differs
            digits <<= uint64(1)
            index += 1
    return dropped


@kernel
def draw_masks(keys: Integers, p: float, masks: Floats) -> None:
    """One dropout mask a row, scaled to mean 1."""
    limit, scale = np.int64(p * 2.0**32), float32(1 / (1 - p))
    for row in range(len(keys)):
        key = keys[row]
        for unit in range(masks.shape[1]):
            masks[row, unit] = scale if np.int64(generate_word(key, unit) >> uint64(32)) >= limit else float32(0)


@kernel
def average_masks(needed: Floats, keys: Integers, p: float, weights: Floats, masks: Floats) -> None:
    """Add Σₜ weightsₜ·maskₜ to `masks` wherever `needed` is nonzero, from lookup tables for eight ticks at a time."""
    tick_count, units = len(weights), np.empty(masks.shape[1], np.uint32)
    for first_tick in range(0, tick_count, 64):
        lookup = np.zeros((8, 256), np.float32)
        for bit, weight in enumerate(weights[first_tick : first_tick + 64] / (1 - p)):
            for byte in range(256):
                lookup[bit // 8, byte] += weight * (1 - (byte >> bit % 8 & 1))
        for row in range(len(keys)):
            for unit in list_nonzero(needed[row], units):
                dropped, total = (
                    draw_dropped_ticks(keys[row], np.int64(unit), first_tick, tick_count, p),
                    masks[row, unit],
                )
                for byte in range(8):
                    total += lookup[byte, dropped >> uint64(8 * byte) & uint64(255)]
                masks[row, unit] = total
