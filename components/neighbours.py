"""Exact nearest neighbours among the rows of a matrix, with faiss or with any scoring function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .kernels import ranking, supports_tensor, to_arrays

MAX_TILE_ELEMENTS, MAX_TILE_QUERIES = 2**24, 256
EXTRA_CANDIDATES = 4  # beyond k, so that the gap to the last candidate is nearly always wider than the rounding error
MAX_ID, MAX_FLOAT32 = np.iinfo(np.int64).max, float(np.finfo(np.float32).max)


class Hits(NamedTuple):
    """The result of a search: a row for each query, best first, and among equal scores oldest first.

    Attributes:
        ids: Shape `(query_count, k)`. Padding is −1.
        scores: Of the same shape. Padding is 0.
        mask: Of the same shape. Padding is false.

    Example:
        >>> hits = Hits(torch.tensor([[7, -1]]), torch.tensor([[0.5, 0.0]]), torch.tensor([[True, False]]))
        >>> hits.ids[hits.mask]
        tensor([7])
    """

    ids: Tensor
    scores: Tensor
    mask: Tensor


def compute_scores(queries: Tensor, keys: Tensor, is_cosine: bool) -> Tensor:
    """Cosines or squared distances, with shape `(query_count, key_count)`."""
    is_traced = torch._C._are_functorch_transforms_active() or queries.requires_grad or keys.requires_grad
    are_matrices = queries.dim() == keys.dim() == 2 and queries.shape[1] == keys.shape[1]
    if not is_traced and are_matrices and supports_tensor(queries) and supports_tensor(keys):
        scores = np.empty((len(queries), len(keys)), np.float32)
        ranking.fill_scores(*to_arrays(queries, keys, queries.double() @ keys.double().T), is_cosine, scores)
        return torch.from_numpy(scores)
    if is_cosine:
        queries, keys = (vectors / vectors.norm(dim=-1, keepdim=True) for vectors in (queries, keys))
        return queries @ keys.T
    # Not a matrix product, which loses the digits of small distances between large vectors.
    distances = torch.cdist(queries.double(), keys.double(), compute_mode="donot_use_mm_for_euclid_dist")
    return distances.square().to(queries.dtype)


def apply_threshold(scores: Tensor, threshold: float | None, is_cosine: bool) -> Tensor:
    """Whether each score is strictly better than `threshold`, and not NaN."""
    if threshold is None:
        return ~scores.isnan()
    return scores > threshold if is_cosine else scores < threshold


def sort_hits(ids: Tensor, scores: Tensor, mask: Tensor, is_cosine: bool) -> Hits:
    """A stable sort by score along the last dimension, on any device."""
    costs = (-scores if is_cosine else scores).clamp(max=torch.finfo(scores.dtype).max)
    order = costs.masked_fill(~mask, torch.inf).argsort(stable=True)
    mask = mask.gather(-1, order)
    return Hits(ids.gather(-1, order).masked_fill(~mask, -1), scores.gather(-1, order).masked_fill(~mask, 0), mask)


def pad_hits(hits: Hits, width: int) -> Hits:
    padding = (0, width - hits.ids.shape[-1])
    return Hits(F.pad(hits.ids, padding, value=-1), F.pad(hits.scores, padding), F.pad(hits.mask, padding))


def concatenate_hits(tiles: list[Hits]) -> Hits:
    """Join the rows of `tiles`, padded to the width of the widest."""
    width = max(tile.ids.shape[1] for tile in tiles)
    return Hits(*map(torch.cat, zip(*(pad_hits(tile, width) for tile in tiles), strict=True)))


def allocate_results(query_count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Scores and ids for a kernel to fill. Its heap needs at least one column."""
    shape = query_count, max(width, 1)
    return np.empty(shape, np.float32), np.empty(shape, np.int64)


@contextmanager
def use_faiss(thread_count: int) -> Iterator[Any]:
    """Yield the module `faiss`, limited to `thread_count` threads."""
    import faiss  # it may load a second OpenMP runtime, which a program that never searches should not have

    previous_count = faiss.omp_get_max_threads()  # torch shares this setting
    faiss.omp_set_num_threads(thread_count)
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(previous_count)


class Search(NamedTuple):
    """A search for the `k` best of `keys`, or all if `k` is None, among those strictly better than `threshold`."""

    keys: np.ndarray
    ids: np.ndarray
    is_cosine: bool
    k: int | None
    threshold: float | None

    def run_scoring(self, queries: Tensor, score: Callable[[Tensor, Tensor], Tensor]) -> Hits:
        """Score every pair, in tiles small enough for a `score` that broadcasts over every dimension."""
        tiles = []
        for tile in queries.split(max(1, min(MAX_TILE_QUERIES, MAX_TILE_ELEMENTS // len(self.keys)))):
            blocks = torch.from_numpy(self.keys).split(max(1, MAX_TILE_ELEMENTS // tile.numel()))
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                scores = torch.cat([score(tile, block).float() for block in blocks], dim=1)
            if scores.shape != (expected := (len(tile), len(self.keys))):
                raise ValueError(f"`score` must return the shape {list(expected)}, not {list(scores.shape)}.")
            width = self.k or int(apply_threshold(scores, self.threshold, self.is_cosine).sum(1).max())
            best = allocate_results(len(tile), width)
            ranking.rank_scores(*to_arrays(scores), *self._get_ranking(), *best)
            tiles.append(self._to_hits(*best))
        return concatenate_hits(tiles)

    def run_faiss(self, queries: np.ndarray, index: np.ndarray, thread_count: int) -> Hits:
        """Let faiss select candidates from `index`, which is `keys` or their unit vectors, and rank them exactly.

        These are the routines of faiss's flat index, run on `index` in place, so there is no copy to synchronise.
        """
        with use_faiss(thread_count) as faiss:
            if self.k is not None:
                return self._search_top_k(faiss, queries, index, self.k)
            size = max(1, MAX_TILE_ELEMENTS // len(index))
            tiles = [queries[start : start + size] for start in range(0, len(queries), size)]
            return concatenate_hits([self._search_range(faiss, tile, index) for tile in tiles])

    def _search_top_k(self, faiss: Any, queries: np.ndarray, index: np.ndarray, k: int) -> Hits:
        if (count := k + EXTRA_CANDIDATES) >= len(index):
            return self._search_exhaustively(queries)
        metric = faiss.METRIC_INNER_PRODUCT if self.is_cosine else faiss.METRIC_L2
        scores, rows = faiss.knn(ranking.normalise_rows(queries) if self.is_cosine else queries, index, count, metric)
        candidates = rows.ravel(), np.arange(0, rows.size + 1, count), scores[:, -1].copy()
        best_scores, best_ids = best = allocate_results(len(queries), k)
        uncertain = ranking.rank_candidates(queries, self.keys, *candidates, *self._get_ranking(), *best)
        if len(uncertain):
            best_ids[uncertain], best_scores[uncertain], _ = to_arrays(*self._search_exhaustively(queries[uncertain]))
        return self._to_hits(*best)

    def _search_range(self, faiss: Any, queries: np.ndarray, index: np.ndarray) -> Hits:
        """The radius is widened by the rounding error, so that the candidates include every match."""
        limit, longest_query = self._get_limit(), queries[np.einsum("ij,ij->i", queries, queries).argmax()]
        radius = limit + 2 * ranking.bound_error(longest_query, limit, self.is_cosine)
        if not abs(radius) < MAX_FLOAT32:
            return self._search_exhaustively(queries)
        radius, result = -radius if self.is_cosine else radius, faiss.RangeSearchResult(len(queries))
        search = faiss.range_search_inner_product if self.is_cosine else faiss.range_search_L2sqr
        vectors = ranking.normalise_rows(queries) if self.is_cosine else queries
        search(faiss.swig_ptr(vectors), faiss.swig_ptr(index), index.shape[1], len(queries), len(index), radius, result)
        offsets = faiss.rev_swig_ptr(result.lims, len(queries) + 1).astype(np.int64)
        rows, cutoffs = faiss.rev_swig_ptr(result.labels, int(offsets[-1])), np.full(len(queries), radius, np.float32)
        best = allocate_results(len(queries), int(np.diff(offsets).max()))
        ranking.rank_candidates(queries, self.keys, rows, offsets, cutoffs, *self._get_ranking(), *best)
        return self._to_hits(*best)

    def _search_exhaustively(self, queries: np.ndarray) -> Hits:
        return self.run_scoring(torch.from_numpy(queries), partial(compute_scores, is_cosine=self.is_cosine))

    def _get_limit(self) -> float:
        """`threshold` as a cost, rounded to float32 as the scores are."""
        if self.threshold is None:
            return np.inf
        threshold = float(self.threshold)
        threshold = float(np.float32(threshold)) if abs(threshold) <= MAX_FLOAT32 else threshold * np.inf
        return -threshold if self.is_cosine else threshold

    def _get_ranking(self) -> tuple[np.ndarray, bool, float, int]:
        """The kernels' arguments. An entry whose cost equals the limit is a match only if there is no threshold."""
        return self.ids, self.is_cosine, self._get_limit(), MAX_ID if self.threshold is None else -1

    def _to_hits(self, scores: np.ndarray, ids: np.ndarray) -> Hits:
        if self.k is None:
            width = int((ids >= 0).any(0).sum())
            scores, ids = scores[:, :width].copy(), ids[:, :width].copy()
        return Hits(torch.from_numpy(ids), torch.from_numpy(scores), torch.from_numpy(ids >= 0))
