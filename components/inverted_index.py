"""Approximate nearest neighbours, among the entries of the clusters that are nearest to a query."""

import math
from typing import Any

import numpy as np
import torch

from .kernels import ranking
from .neighbours import Hits, Search, apply_threshold, use_faiss

MAX_EXACT_SIZE, MAX_CLUSTER_COUNT, ENTRIES_PER_CENTROID = 8192, 1024, 40


def build_inverted_index(keys: np.ndarray, ids: np.ndarray, is_cosine: bool, thread_count: int) -> Any:
    """faiss's IVF index of `keys`, with 2·sqrt(len(keys)) k-means clusters, up to `MAX_CLUSTER_COUNT`."""
    vectors = ranking.normalise_rows(keys) if is_cosine else keys
    cluster_count = min(2 * math.isqrt(len(keys)), MAX_CLUSTER_COUNT)
    with use_faiss(thread_count) as faiss:
        metric = faiss.METRIC_INNER_PRODUCT if is_cosine else faiss.METRIC_L2
        index = faiss.index_factory(keys.shape[1], f"IVF{cluster_count},Flat", metric)
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, ENTRIES_PER_CENTROID  # for k-means
        index.train(vectors)
        index.add_with_ids(vectors, ids)
    return index


def search_inverted_index(index: Any, search: Search, queries: np.ndarray, probe_count: int, thread_count: int) -> Hits:
    """The `search.k` best entries in each query's `probe_count` nearest clusters."""
    index.nprobe = probe_count
    with use_faiss(thread_count):
        scores, ids = index.search(ranking.normalise_rows(queries) if search.is_cosine else queries, search.k)
    scores, ids = torch.from_numpy(scores), torch.from_numpy(ids)
    mask = (ids >= 0) & apply_threshold(scores, search.threshold, search.is_cosine)
    return Hits(ids.where(mask, -1), scores.where(mask, 0), mask)
