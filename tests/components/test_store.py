import io

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from metacog.components import EpisodicStore
from metacog.testing import check_component, parametrize_with_checks

DIM = 3
FIELDS = {"cost": torch.float32, "action": (torch.int64, 2)}
# Integers produce exact ties, duplicates and scores that equal a threshold.
vectors = st.lists(st.lists(st.integers(-2, 2), min_size=DIM, max_size=DIM).filter(any), min_size=1, max_size=5)


def reload_store(store, **options):
    torch.save(store.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh = EpisodicStore(store.dim, **{"metric": store.metric, "capacity": store.capacity} | options)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


class StoreStateMachine(RuleBasedStateMachine):
    @initialize(
        metric=st.sampled_from(["l2", "cosine"]),
        capacity=st.none() | st.integers(5, 12),
        backend=st.sampled_from(["faiss", "torch"]),
    )
    def create_store(self, metric, capacity, backend):
        self.store, self.entries, self.count = EpisodicStore(DIM, metric, FIELDS, capacity, backend), {}, 0

    def draw_ids(self, data):
        return data.draw(st.lists(st.sampled_from(list(self.entries)), unique=True))

    @rule(keys=vectors)
    def add_entries(self, keys):
        ids = list(range(self.count, self.count + len(keys)))
        assert self.store.add(keys, cost=ids, action=[[i, -i] for i in ids]).tolist() == ids
        self.entries |= {i: [key, i] for i, key in zip(ids, keys, strict=True)}
        self.entries, self.count = dict(list(self.entries.items())[-(self.store.capacity or 10**6) :]), ids[-1] + 1

    @precondition(lambda self: self.entries)
    @rule(data=st.data(), cost=st.integers(-9, 9))
    def update_entries(self, data, cost):
        self.store.update(ids := self.draw_ids(data), cost=cost)
        for i in ids:
            self.entries[i][1] = cost

    @precondition(lambda self: self.entries)
    @rule(data=st.data())
    def remove_entries(self, data):
        self.store.remove(ids := self.draw_ids(data))
        for i in ids:
            del self.entries[i]
            with pytest.raises(KeyError):
                self.store.get([i])

    @rule()
    def save_and_load(self):
        self.store = reload_store(self.store, backend=self.store.backend)

    @rule(queries=vectors, k=st.none() | st.integers(1, 8), level=st.none() | st.integers(0, 9))
    def search_entries(self, queries, k, level):
        cosine = self.store.metric == "cosine"
        threshold = level if level is None or not cosine else level / 5 - 0.987
        hits = self.store.search(queries, k, threshold)
        assert k in (None, hits.ids.shape[1])
        for query, ids, scores, mask in zip(np.array(queries), *hits, strict=True):
            expected_scores = {
                i: query @ key / np.linalg.norm(query) / np.linalg.norm(key) if cosine else ((query - key) ** 2).sum()
                for i, (key, _) in self.entries.items()
            }
            passing = [
                s for s in expected_scores.values() if threshold is None or (s > threshold if cosine else s < threshold)
            ]
            results = list(zip(scores[mask].tolist(), ids[mask].tolist(), strict=True))
            assert scores[mask].tolist() == pytest.approx(sorted(passing, reverse=cosine)[:k], abs=1e-5)
            assert [expected_scores[i] for _, i in results] == pytest.approx(scores[mask].tolist(), abs=1e-5)
            assert results == sorted(set(results), key=lambda pair: (-pair[0] if cosine else pair[0], pair[1]))
            assert (ids[~mask] == -1).all()
        assert not self.store.gather(hits)["action"][~hits.mask].any()

    @invariant()
    def check_entries_match(self):
        assert self.store.ids.tolist() == list(self.entries)
        columns = self.store.get(list(self.entries))
        assert [list(pair) for pair in zip(columns["keys"].tolist(), columns["cost"].tolist(), strict=True)] == list(
            self.entries.values()
        )
        assert columns["action"][:, 0].tolist() == list(self.entries)


TestStoreMatchesReferenceDictionary = StoreStateMachine.TestCase
TestStoreMatchesReferenceDictionary.settings = settings(
    max_examples=50, stateful_step_count=30, derandomize=True, deadline=None
)


class EvictsLowestCost(EpisodicStore):
    def evict(self, count):
        return self.ids[self.get(self.ids)["cost"].argsort(stable=True)[:count]]


class EvictsNewest(EpisodicStore):
    def evict(self, count):
        return self.ids[-count:]


class CityBlock(EpisodicStore):
    def score(self, queries, keys):
        return (queries[:, None] - keys).abs().sum(2)


@parametrize_with_checks(
    [
        EpisodicStore(4),
        EpisodicStore(4, "cosine", FIELDS, capacity=5, backend="torch"),
        EvictsLowestCost(4, fields=FIELDS),
        EvictsNewest(4, capacity=3),
        CityBlock(4),
    ]
)
def test_valid_stores_pass(component, check):
    check(component)


@pytest.mark.parametrize(
    ("methods", "check_name"),
    [
        ({"evict": lambda self, count: self.ids[:1]}, "check_eviction_keeps_the_capacity"),
        ({"score": lambda self, queries, keys: (queries @ keys.T).softmax(1)}, "check_search_follows_score"),
        ({"remove": lambda self, ids: None}, "check_invalid_input_changes_nothing"),
        ({"get_extra_state": lambda self: EpisodicStore(4).get_extra_state()}, "check_store_round_trip"),
    ],
)
def test_invalid_stores_fail_a_check(methods, check_name):
    with pytest.raises(AssertionError, match=check_name):
        check_component(type("Broken", (EpisodicStore,), methods)(4))


def test_an_eviction_rule_and_a_score_take_effect():
    store = EvictsLowestCost(1, capacity=3)
    store.add([[0], [1], [2]], cost=[5, 1, 9])
    store.add([[3]], cost=[0])
    assert store.ids.tolist() == [0, 2, 3]
    for store_class, nearest in ((EpisodicStore, 0), (CityBlock, 1)):
        store = store_class(2)
        store.add([[2, 2], [0, 3]])
        assert store.search([[0, 0]], 1).ids.item() == nearest


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda s: s.add([[1, float("nan")]], count=1), "finite"),
        (lambda s: s.add([[1, 1e300]], count=1), "finite"),
        (lambda s: s.add([[0, 0]], count=1), "zero vector"),
        (lambda s: s.add([1, 2], count=1), r"must be \[rows, 2\], not \[2\]"),
        (lambda s: s.add([[1, 2]]), "fields are"),
        (lambda s: s.add([[1, 2]], count=[1, 2]), r"count must be \[1\]"),
        (lambda s: s.add([[1, 2]], count=0.5), "cannot represent"),
        (lambda s: s.add(torch.ones(3, 2), count=1), "more than the capacity"),
        (lambda s: s.search([[1, 2]], 0), "at least 1"),
        (lambda s: s.search([[1, 2]], 1, float("nan")), "NaN"),
        (lambda s: s.update([0], count=3, colour=1), "colour"),
        (lambda s: s.update([0, 0], count=[3, 4]), "twice"),
        (lambda s: s.update([0, 7], count=3), "no entry with id 7"),
        (lambda s: s.remove([0, -1]), "no entry with id -1"),
        (lambda s: s.get([0.5]), "integers"),
        (lambda s: s.load_state_dict(EpisodicStore(3).state_dict()), "dim 3"),
    ],
)
def test_invalid_input_is_named_and_changes_nothing(invalid_call, message):
    store = EpisodicStore(2, "cosine", {"count": torch.int64}, capacity=2)
    store.add([[1, 0], [0, 2]], count=[1, 2])
    with pytest.raises((ValueError, KeyError), match=message):
        invalid_call(store)
    assert {name: column.tolist() for name, column in store.get(store.ids).items()} == {
        "keys": [[1, 0], [0, 2]],
        "count": [1, 2],
    }


def test_input_of_any_float_type_is_copied_and_detached():
    keys, store = torch.randn(4, 6, dtype=torch.bfloat16, requires_grad=True)[:, ::2], EpisodicStore(3)
    store.add(keys)
    hits = store.search(keys, 1)
    assert hits.ids[:, 0].tolist() == [0, 1, 2, 3]
    assert not hits.scores.requires_grad
    store.get(0)["keys"].zero_()
    assert torch.equal(store.get(0)["keys"], keys[0].float())


def test_insertion_at_capacity_reallocates_nothing_and_the_index_stays_bounded():
    store = EpisodicStore(2, capacity=50)
    store.add(torch.randn(50, 2))
    address = store._table["keys"].data_ptr()
    for _ in range(500):
        store.add(torch.randn(1, 2))
    assert store._table["keys"].data_ptr() == address
    assert len(store._table.index_ids) <= 200
    assert store.ids.tolist() == list(range(500, 550))


@pytest.mark.parametrize("store", [EpisodicStore(5, "cosine"), EpisodicStore(5, capacity=3), CityBlock(5)])
def test_causal_search_agrees_with_stepwise_search(store):
    torch.manual_seed(0)
    keys, threshold = torch.randn(20, 9, 5), 0.2 if store.metric == "cosine" else 7
    batched = store.causal_search(keys, threshold)
    assert 0.1 < batched.mask.float().mean() < 0.5
    for episode, ids in zip(keys, batched.ids, strict=True):
        assert torch.equal(store._search_stepwise(episode, threshold).ids, ids)


def test_a_store_filled_in_inference_mode_can_change_afterwards():
    store, restored = EpisodicStore(dim=DIM), EpisodicStore(dim=DIM)
    with torch.inference_mode():
        ids = store.add(torch.randn(5, DIM), cost=torch.zeros(5))
        store.remove(ids[:3])
        restored.load_state_dict(store.state_dict())
    for copy in (store, restored):
        copy.update([3], cost=[1.0])
        copy.remove([4])
        copy.add(torch.randn(1, DIM), cost=torch.full((1,), 2.0))
        assert copy.get([3, 5], "cost")["cost"].tolist() == [1, 2]
