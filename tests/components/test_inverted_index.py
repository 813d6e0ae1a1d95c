"""`EpisodicStore` with `probes`."""

import pytest
import torch

from metacog.components import EpisodicStore


@pytest.fixture(autouse=True)
def lower_exact_size(monkeypatch):
    monkeypatch.setattr("metacog.components.store.MAX_EXACT_SIZE", 1000)


def create_stores(metric, probes, entry_count=8000):
    """An exact and an approximate store of the same entries, and queries."""
    keys, queries = torch.randn(entry_count + 100, 4, generator=torch.Generator().manual_seed(0)).split(entry_count)
    stores = EpisodicStore(4, metric), EpisodicStore(4, metric, probes=probes)
    for store in stores:
        store.remove(store.add(keys)[:7])  # ids then differ from slots
    return *stores, queries


@pytest.mark.parametrize(("metric", "threshold"), [("l2", 0.1), ("cosine", 0.995)])
def test_probing_every_cluster_gives_the_exact_result(metric, threshold):
    exact, approximate, queries = create_stores(metric, probes=1024)
    expected = exact.search(queries, 5, threshold)
    assert 0 < expected.mask.float().mean() < 1
    torch.testing.assert_close(approximate.search(queries, 5, threshold), expected)


def test_two_probes_find_most_neighbours_and_follow_changes():
    exact, approximate, queries = create_stores("l2", probes=2)
    expected, actual = exact.search(queries, 10).ids, approximate.search(queries, 10).ids
    assert 0.7 < (expected[:, :, None] == actual[:, None]).any(2).float().mean() < 1
    ids = approximate.add(queries)
    assert torch.equal(approximate.search(queries, 1).ids[:, 0], ids)
    approximate.remove(ids)
    assert not torch.isin(approximate.search(queries, 1).ids, ids).any()


def test_a_small_store_is_searched_exactly():
    exact, approximate, queries = create_stores("l2", probes=1, entry_count=1000)
    assert torch.equal(approximate.search(queries, 10).ids, exact.search(queries, 10).ids)
