from functools import partial

import faiss
import numpy as np
import pytest
import torch

from metacog.components import EpisodicStore

DIM = 64
MATRIX_PRODUCT_QUERY_COUNT = faiss.cvar.distance_compute_blas_threshold // DIM + 1


class InheritedScore(EpisodicStore):
    def score(self, queries, keys):
        return super().score(queries, keys)


STORE_FACTORIES = {
    "faiss": EpisodicStore,
    "torch": partial(EpisodicStore, backend="torch"),
    "override": InheritedScore,
}
parametrize_stores = pytest.mark.parametrize("create_store", STORE_FACTORIES.values(), ids=STORE_FACTORIES)
parametrize_metrics = pytest.mark.parametrize("metric", ["l2", "cosine"])


def sample_vectors(distribution, count, seed):
    generator = np.random.default_rng(seed)
    noise, cluster = generator.normal(size=(count, DIM)), generator.integers(3, size=count)
    centres = np.random.default_rng(0).normal(size=(3, DIM))[cluster]
    vectors = {
        "normal": noise,
        "offset": 1e4 + noise,
        "distant_clusters": 3e4 * centres + noise,
        "duplicates": centres,
        "near_duplicates": centres * (1 + 1e-7 * noise),
        "tiny": 1e-22 * noise,
        "huge": 1.5e18 * centres + 1e15 * noise,
    }
    return vectors[distribution].astype(np.float32)


def compute_expected(store, queries):
    """Every entry's id and score for each query, by a stable sort of scores computed in float64."""
    keys, queries = store.get(store.ids)["keys"].double().numpy(), queries.astype(float)
    if store.metric == "cosine":
        costs = -(queries[:, None] * keys).sum(2) / np.sqrt((queries**2).sum(1)[:, None] * (keys**2).sum(1))
    else:
        costs = ((queries[:, None] - keys) ** 2).sum(2)
    costs, order = torch.from_numpy(costs).float().sort(stable=True)
    return store.ids[order], -costs if store.metric == "cosine" else costs


@parametrize_stores
@parametrize_metrics
@pytest.mark.parametrize(
    "distribution", ["normal", "offset", "distant_clusters", "duplicates", "near_duplicates", "tiny", "huge"]
)
def test_search_is_exact_at_any_batch_size_after_evictions(create_store, metric, distribution):
    store, queries = create_store(DIM, metric, capacity=60), sample_vectors(distribution, 3, seed=9)
    for seed in range(4):
        store.add(sample_vectors(distribution, 25, seed + 1))
    store.remove(store.ids[5:40:7])
    ids, scores = compute_expected(store, queries)
    threshold = float(scores[0, 25])
    matches = scores > threshold if metric == "cosine" else scores < threshold
    for repeat_count in (1, MATRIX_PRODUCT_QUERY_COUNT // 3 + 1):
        batch = np.tile(queries, (repeat_count, 1))
        for k in (1, 7, len(store)) if repeat_count == 1 else (7,):
            hits = store.search(batch, k)
            assert torch.equal(hits.ids, ids[:, :k].repeat(repeat_count, 1))
            assert torch.equal(hits.scores[-3:], scores[:, :k])
        for k in (30, None):
            expected = ids.where(matches, -1)[:, : k or matches.sum(1).max()]
            assert torch.equal(store.search(batch, k, threshold).ids, expected.repeat(repeat_count, 1))


@parametrize_stores
@parametrize_metrics
@pytest.mark.parametrize("threshold", [-np.inf, -1e300, 1e300, np.inf])
def test_an_extreme_threshold_matches_all_entries_or_none(create_store, metric, threshold):
    store = create_store(2, metric)
    store.add([[1, 0], [1, 1]])
    matches_all = (threshold < 0) == (metric == "cosine")
    assert store.search([[1, 0]], None, threshold).ids.tolist() == [[0, 1] if matches_all else []]
    assert store.search([[1, 0]], 3, threshold).ids.tolist() == [[0, 1, -1] if matches_all else [-1] * 3]


@parametrize_stores
@parametrize_metrics
@pytest.mark.parametrize(("k", "threshold"), [(3, None), (None, 0.5), (None, None)])
def test_tiling_leaves_the_result_unchanged(create_store, metric, k, threshold, monkeypatch):
    torch.manual_seed(0)
    store, queries = create_store(2, metric), torch.randn(11, 2)
    store.add(torch.randn(40, 2))
    expected = store.search(queries, k, threshold)
    monkeypatch.setattr("metacog.components.neighbours.MAX_TILE_ELEMENTS", 100)
    assert all(map(torch.equal, store.search(queries, k, threshold), expected))


@pytest.mark.parametrize(
    ("metric", "distribution"), [("l2", "distant_clusters"), ("l2", "duplicates"), ("cosine", "duplicates")]
)
def test_causal_search_of_a_long_episode_ranks_as_search_does(metric, distribution):
    store, keys = EpisodicStore(DIM, metric), torch.from_numpy(sample_vectors(distribution, 40, seed=1))
    store.add(keys[:-1])
    assert torch.equal(store.causal_search(keys[None]).ids[0, -1], store.search(keys[-1:], None).ids[0])


def test_an_overridden_score_that_is_nan_never_matches():
    class SquareRootScore(EpisodicStore):
        def score(self, queries, keys):
            return (keys.T - queries).sqrt()

    store = SquareRootScore(1)
    store.add([[-1], [4], [1]])
    assert store.search([[0]], 3).ids.tolist() == [[2, 1, -1]]


@pytest.mark.parametrize("k", [1, None])
def test_search_leaves_the_thread_count_unchanged(k, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    store = EpisodicStore(2, threads=1)
    store.add(torch.randn(20, 2))
    store.search([[0, 1]], k, threshold=0.5)
    assert torch.get_num_threads() == 3
