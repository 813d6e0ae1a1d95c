"""Scores and their ranking, computed in one way for every backend and batch size.

A score is accumulated in float64 from one query and one key, and then rounded to float32. Entries are ranked by
`(cost, id)`, where the cost is the score, negated under the cosine. The best ones so far are kept in a max-heap.
"""

import numpy as np
from numba import float32, float64, njit
from numpy.typing import NDArray

from .masks import Floats, Integers
from .simd import kernel

FLOAT32_EPSILON, FLOAT64_EPSILON, FLOAT32_TINY = 2.0**-23, 2.0**-52, 2.0**-126


@njit(cache=True, error_model="numpy", fastmath={"reassoc"})
def compute_cost(queries: Floats, query: int, keys: Floats, row: int, is_cosine: bool) -> float:
    """The squared distance or the negated cosine between `queries[query]` and `keys[row]`."""
    total = query_norm = key_norm = 0.0
    if not is_cosine:
        for i in range(keys.shape[1]):
            difference = float64(queries[query, i]) - float64(keys[row, i])
            total += difference * difference
        return float32(total)
    for i in range(keys.shape[1]):
        x, y = float64(queries[query, i]), float64(keys[row, i])
        total, query_norm, key_norm = total + x * y, query_norm + x * x, key_norm + y * y
    return float32(-total / np.sqrt(query_norm * key_norm))


@njit(cache=True, fastmath={"reassoc"})
def compute_squared_norm(vector: Floats) -> float:
    total = 0.0
    for i in range(len(vector)):
        total += float64(vector[i]) * vector[i]
    return total


@kernel
def compute_norm_range(vectors: Floats) -> tuple[float, float]:
    """The least and the greatest squared norm among the rows. A NaN counts as infinite."""
    least, greatest = np.inf, 0.0
    for row in range(len(vectors)):
        squared_norm = compute_squared_norm(vectors[row])
        least, greatest = min(least, squared_norm), np.inf if np.isnan(squared_norm) else max(greatest, squared_norm)
    return least, greatest


@kernel
def normalise_rows(vectors: Floats) -> Floats:
    """Unit vectors. Norms are computed in float64, where small ones do not underflow."""
    unit_vectors = np.empty_like(vectors)
    for row in range(len(vectors)):
        scale = 1 / np.sqrt(compute_squared_norm(vectors[row]))
        for i in range(vectors.shape[1]):
            unit_vectors[row, i] = scale * vectors[row, i]
    return unit_vectors


@kernel
def fill_scores(queries: Floats, keys: Floats, products: NDArray[np.float64], is_cosine: bool, scores: Floats) -> None:
    """Derive `scores` from `products`, which is `queries @ keys.T` in float64. Both are `(query_count, key_count)`.

    `compute_cost` is called only where the rounding error of that shortcut could change the float32 result.
    """
    tolerance = 2 * (keys.shape[1] + 8) * FLOAT64_EPSILON
    key_terms, is_uncertain = np.empty(len(keys)), np.empty(len(keys), np.bool_)
    for row in range(len(keys)):
        squared_norm = compute_squared_norm(keys[row])
        key_terms[row] = 1 / np.sqrt(squared_norm) if is_cosine else squared_norm
    for query in range(len(queries)):
        squared_norm = compute_squared_norm(queries[query])
        inverse_norm = 1 / np.sqrt(squared_norm)
        for row in range(len(keys)):  # kept apart from the next loop, so that it is vectorised
            product, total = products[query, row], squared_norm + key_terms[row]
            score = product * inverse_norm * key_terms[row] if is_cosine else total - 2 * product
            error = tolerance if is_cosine else tolerance * total
            scores[query, row], is_uncertain[row] = score, float32(score - error) != float32(score + error)
        for row in range(len(keys)):
            if is_uncertain[row]:
                cost = compute_cost(queries, query, keys, row, is_cosine)
                scores[query, row] = -cost if is_cosine else cost


@kernel
def bound_error(query: Floats, cost: float, is_cosine: bool) -> float:
    """How far a float32 search can overestimate the cost of a key whose true cost is at most `cost`.

    The worst case is the expansion ‖q‖² + ‖x‖² − 2q·x, whose terms sum to at most (‖q‖ + ‖x‖)² ≤ (2‖q‖ + √cost)².
    The result is infinite if that overflows float32.
    """
    magnitude = 2.0 if is_cosine else 2 * (2 * np.sqrt(compute_squared_norm(query)) + np.sqrt(max(cost, 0.0))) ** 2
    return (len(query) + 8) * (FLOAT32_EPSILON / 4 * float32(magnitude) + FLOAT32_TINY)


@njit(inline="always")
def is_better(cost: float, entry_id: int, other_cost: float, other_id: int) -> bool:
    return cost < other_cost or (cost == other_cost and entry_id < other_id)


@kernel
def replace_root(costs: Floats, ids: Integers, size: int, cost: float, entry_id: int) -> None:
    """Replace the worst entry of the heap in the first `size` elements of `costs` and `ids`."""
    parent, child = 0, 1
    while child < size:
        if child + 1 < size and is_better(costs[child], ids[child], costs[child + 1], ids[child + 1]):
            child += 1
        if not is_better(cost, entry_id, costs[child], ids[child]):
            break
        costs[parent], ids[parent] = costs[child], ids[child]
        parent, child = child, 2 * child + 1
    costs[parent], ids[parent] = cost, entry_id


@kernel
def finish_heap(costs: Floats, ids: Integers, padding_id: int, is_cosine: bool) -> None:
    """Sort the heap, best first, and convert its costs to scores. Padding gets the id −1 and the score 0."""
    for last in range(len(ids) - 1, -1, -1):
        cost, entry_id = costs[0], ids[0]
        replace_root(costs, ids, last, costs[last], ids[last])
        if entry_id == padding_id:
            costs[last], ids[last] = 0, -1
        else:
            costs[last], ids[last] = -cost if is_cosine else cost, entry_id


@kernel
def rank_scores(
    scores: Floats, ids: Integers, is_cosine: bool, limit: float, padding_id: int, best: Floats, best_ids: Integers
) -> None:
    """Fill each row of `best` and `best_ids` with the best entries that rank before `(limit, padding_id)`."""
    for query in range(len(scores)):
        costs, heap_ids = best[query], best_ids[query]
        costs[:], heap_ids[:] = limit, padding_id
        for row in range(len(ids)):
            cost = -scores[query, row] if is_cosine else scores[query, row]
            if is_better(cost, ids[row], costs[0], heap_ids[0]):
                replace_root(costs, heap_ids, len(costs), cost, ids[row])
        finish_heap(costs, heap_ids, padding_id, is_cosine)


@kernel
def rank_candidates(
    queries: Floats,
    keys: Floats,
    rows: Integers,
    offsets: Integers,
    cutoffs: Floats,
    ids: Integers,
    is_cosine: bool,
    limit: float,
    padding_id: int,
    best: Floats,
    best_ids: Integers,
) -> Integers:
    """`rank_scores` for the candidates of an approximate search: `rows[offsets[i] : offsets[i + 1]]` for query i.

    `cutoffs[i]` is an approximate score that no other key beats. Returns the indices of the queries for which another
    key could still belong in the result, because of a tie or a rounding error.
    """
    is_uncertain = np.empty(len(queries), np.bool_)
    for query in range(len(queries)):
        costs, heap_ids = best[query], best_ids[query]
        costs[:], heap_ids[:] = limit, padding_id
        for row in rows[offsets[query] : offsets[query + 1]]:
            if row >= 0:  # faiss pads with −1
                cost = compute_cost(queries, query, keys, row, is_cosine)
                if is_better(cost, ids[row], costs[0], heap_ids[0]):
                    replace_root(costs, heap_ids, len(costs), cost, ids[row])
        cutoff = -cutoffs[query] if is_cosine else cutoffs[query]
        is_uncertain[query] = not cutoff > costs[0] + bound_error(queries[query], float64(costs[0]), is_cosine)
        finish_heap(costs, heap_ids, padding_id, is_cosine)
    return np.flatnonzero(is_uncertain)
