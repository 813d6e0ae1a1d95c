"""A whole cascade over ReLU → dropout → linear → sigmoid, with its derivatives.

A row's ticks form a tree. Its root has the logits without dropout, and each other node drops one more active unit than
its parent. Ticks that drop nothing, or the same single unit, share a node and so one sigmoid. Masks are never averaged
before the sigmoid, since that removes the cascade's effect on learning.

Outputs come in blocks of `LANES`. Shapes: `hidden` [networks, rows, units], `weight` [networks, blocks, units,
LANES], `bias` [networks, blocks, LANES], `keys` [networks, rows], outputs [networks, rows, blocks × LANES].
`jacobians` [terms, blocks × LANES] has the outputs' derivatives by each row's bias, then by its active units' terms.
"""

from collections import namedtuple
from typing import Any

import numpy as np
from numba import float32, uint32, uint64

from . import simd
from .masks import Floats, Integers, draw_dropped_ticks, list_nonzero
from .simd import LANES, inlined, kernel, load_vector, store_vector

# Adding it leaves a float's nearest integer, plus the exponent bias, in the low bits.
ROUNDING_OFFSET = 1.5 * 2**23 + 127

# The tree of up to 64 ticks. `tick_nodes` is indexed by tick, `words` by active unit, and the next three by node.
# `weights` sums the weights of the ticks that end at a node, and `leaves` lists the nodes at which any do.
Tree = namedtuple("Tree", "tick_nodes words parents units weights leaves")


@inlined
def compute_sigmoid(x: Any) -> Any:
    """To float32's precision, with exp(−x) = 2ⁿ·2ʳ and a polynomial for 2ʳ on [−½, ½]."""
    power = simd.minimum(simd.maximum(x * -1.4426950408889634, -100), 100)
    rounded = power + ROUNDING_OFFSET
    r = power - (rounded - ROUNDING_OFFSET)
    series = (((r * 0.00132647273 + 0.00967151305) * r + 0.0555073375) * r + 0.240222421) * r + 0.693146978
    return 1 / ((series * r + 1) * simd.shift_bits(rounded, 23) + 1)


@inlined
def add_vector(array: Floats, index: int, value: Any, is_initialized: bool = True) -> None:
    store_vector(array, index, load_vector(array, index) + value if is_initialized else value)


@inlined
def allocate_tree(size: int) -> Tree:
    indices = np.empty((4, size), np.uint32)
    return Tree(indices[0], np.empty(size, np.uint64), indices[1], indices[2], np.empty(size, np.float32), indices[3])


@inlined
def build_tree(tree: Tree, active: Any, key: int, p: float, tick_weights: Floats, first_tick: int) -> tuple[int, Any]:
    """Fill `tree` for the 64 ticks from `first_tick`, and return its node count and its leaves."""
    tick_nodes, words, parents, units, weights, leaves = tree
    tick_nodes[:64], node_count, leaf_count, seen = 0, 1, 0, uint64(0)
    for i, unit in enumerate(active):
        words[i] = draw_dropped_ticks(key, np.int64(unit), first_tick, len(tick_weights), p)
    for i, unit in enumerate(active):
        shared_node, dropped = uint32(node_count), words[i]
        parents[shared_node], units[shared_node] = 0, unit
        node_count += 1
        while dropped:  # without a branch: a node is always written, and kept if the tick has an earlier drop
            bit, node = uint64(simd.count_trailing_zeros(dropped)), uint32(node_count)
            parents[node], units[node], is_kept = tick_nodes[bit], unit, seen >> bit & uint64(1) != 0
            tick_nodes[bit] = node if is_kept else shared_node
            node_count += is_kept
            dropped &= dropped - uint64(1)
        seen |= words[i]
    weights[:node_count] = 0
    for tick in range(min(64, len(tick_weights) - first_tick)):
        weights[tick_nodes[tick]] += tick_weights[uint32(first_tick + tick)]
    for node in range(node_count):
        leaves[uint32(leaf_count)] = node
        leaf_count += weights[node] != 0
    return node_count, leaves[:leaf_count]


@inlined
def sum_dropped_slopes(tree: Tree, node_count: int, slopes: Floats, dropped_slopes: Floats) -> None:
    """For each active unit, the sum of `slopes` over the nodes that drop it and their descendants."""
    total, previous_unit = simd.broadcast_scalar(0), uint32(0)
    for node in range(node_count - 1, 0, -1):  # a unit's nodes are consecutive
        slope, unit = load_vector(slopes, node), tree.units[node]
        add_vector(slopes, tree.parents[node], slope)
        total, previous_unit = total * float32(unit == previous_unit) + slope, unit
        store_vector(dropped_slopes, unit, total)


@kernel
def compute_means(
    hidden: Floats,
    weight: Floats,
    bias: Floats,
    keys: Integers,
    p: float,
    tick_weights: Floats,
    means: Floats,
    jacobians: Floats,
) -> None:
    """Fill `means`, and `jacobians` unless it is empty. `tick_weights` sums to 1."""
    size, first_term = 65 * hidden.shape[2] + 2, 0
    indices, tree = np.empty(hidden.shape[2], np.uint32), allocate_tree(size)
    logits, slopes = np.empty((size, LANES), np.float32), np.zeros((size, LANES), np.float32)
    dropped_slopes, zero = np.empty((hidden.shape[2], LANES), np.float32), simd.broadcast_scalar(0)
    for network, row in np.ndindex(keys.shape):
        h, mean, total_weight = hidden[network, row], means[network, row], float32(0)
        active = list_nonzero(h, indices)
        for first_tick in range(0, len(tick_weights), 64):
            node_count, leaves = build_tree(tree, active, keys[network, row], p, tick_weights, first_tick)
            total_weight += tree.weights[:node_count].sum()  # in the same order as `total`, so that no mean exceeds 1
            for block in range(weight.shape[1]):
                w, root = weight[network, block], load_vector(bias[network], block)
                for unit in active:
                    root = root + load_vector(w, unit) * h[unit]
                store_vector(logits, 0, root)
                for node in range(1, node_count):
                    unit = tree.units[node]
                    store_vector(logits, node, load_vector(logits, tree.parents[node]) - load_vector(w, unit) * h[unit])
                    store_vector(slopes, node, zero)
                total, total_slope = zero, zero
                for leaf in leaves:
                    drive = compute_sigmoid(load_vector(logits, leaf))
                    slope = drive * tree.weights[leaf] * (1 - drive)
                    total, total_slope = total + drive * tree.weights[leaf], total_slope + slope
                    store_vector(slopes, leaf, slope)
                add_vector(mean, block, total, first_tick > 0)
                if len(jacobians):
                    sum_dropped_slopes(tree, node_count, slopes, dropped_slopes)
                    add_vector(jacobians[first_term], block, total_slope, first_tick > 0)
                    for i, unit in enumerate(active):
                        slope = total_slope - load_vector(dropped_slopes, unit)
                        add_vector(jacobians[first_term + 1 + i], block, slope, first_tick > 0)
        first_term += 1 + len(active)
        for block in range(weight.shape[1]):
            store_vector(mean, block, load_vector(mean, block) / total_weight)


@kernel
def add_gradients(
    hidden: Floats,
    weight: Floats,
    jacobians: Floats,
    grad_means: Floats,
    grad_hidden: Floats,
    grad_weight: Floats,
    grad_bias: Floats,
) -> None:
    indices, term = np.empty(hidden.shape[2], np.uint32), 0
    for network, row in np.ndindex(hidden.shape[:2]):
        h, grad_mean = hidden[network, row], grad_means[network, row]
        for block in range(weight.shape[1]):
            add_vector(grad_bias[network], block, load_vector(grad_mean, block) * load_vector(jacobians[term], block))
        for unit in list_nonzero(h, indices):
            term, total = term + 1, simd.broadcast_scalar(0)
            for block in range(weight.shape[1]):
                grad = load_vector(grad_mean, block) * load_vector(jacobians[term], block)
                add_vector(grad_weight[network, block], unit, grad * h[unit])
                total = total + grad * load_vector(weight[network, block], unit)
            grad_hidden[network, row, unit] = simd.sum_lanes(total)
        term += 1
