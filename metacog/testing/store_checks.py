"""The checks of an `EpisodicStore`, which, unlike the other components, is not a function of one input."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy

import torch
from torch import Tensor

from metacog.components import EpisodicStore

from .checks import ROW_COUNT, are_close, copy_state_dict, require_condition
from .harnesses import StoreHarness


def get_contents(store: EpisodicStore) -> list[Tensor]:
    return [store.ids, *store.get(store.ids).values()]


def check_empty_store_returns_padding(harness: StoreHarness) -> None:
    hits = harness.component.search(harness.sample_input(ROW_COUNT), 3)
    require_condition(
        hits.ids.shape == (ROW_COUNT, 3), f"3 neighbours of {ROW_COUNT} queries have the shape {tuple(hits.ids.shape)}"
    )
    require_condition(
        (hits.ids == -1).all() and not hits.mask.any(), "an empty store gave something other than padding"
    )


def check_entries_are_kept(harness: StoreHarness) -> None:
    store, keys, payload = (
        harness.component,
        harness.sample_input(harness.capacity),
        harness.sample_payload(harness.capacity),
    )
    expected = deepcopy({"keys": keys} | payload)
    ids = store.add(keys, **payload)
    require_condition(torch.equal(keys, expected["keys"]), "`add` changed the keys in place")
    keys.zero_()
    for name, values in expected.items():
        require_condition(
            torch.equal(store.get(ids)[name], values), f"`get` does not return the {name} that were added"
        )


def check_search_follows_score(harness: StoreHarness) -> None:
    store, ids, queries = harness.component, harness.add_entries(harness.capacity), harness.sample_input(ROW_COUNT)
    scores = store.score(queries, store.get(ids)["keys"])
    require_condition(
        scores.shape == (ROW_COUNT, len(ids)), f"`score` gave the shape {tuple(scores.shape)}, not [queries, keys]"
    )
    require_condition(
        are_close(store.score(queries[:2], store.get(ids[:1])["keys"]), scores[:2, :1]), "a score depends on other rows"
    )
    best = scores.sort(descending=store.metric == "cosine").values
    require_condition(
        are_close(store.search(queries, None).scores, best), "`search` does not rank every entry by `score`"
    )
    require_condition(
        are_close(store.search(queries, 1).scores, best[:, :1]), "the nearest entry is not the best by `score`"
    )
    threshold = float(scores.mean()) + 1e-3
    matches = scores > threshold if store.metric == "cosine" else scores < threshold
    require_condition(
        torch.equal(store.search(queries, None, threshold).mask.sum(1), matches.sum(1)),
        "`search` does not apply the threshold",
    )


def check_eviction_keeps_the_capacity(harness: StoreHarness) -> None:
    store, newest = harness.component, harness.add_entries(harness.capacity).max()
    for count in (1, min(3, harness.capacity), 1, harness.capacity):
        ids = harness.add_entries(count)
        require_condition(len(store) == harness.capacity, f"a full store of {harness.capacity} now holds {len(store)}")
        require_condition(
            ids.min() > newest and torch.isin(ids, store.ids).all(), "new entries are missing, or reuse ids"
        )
        newest = ids.max()


def check_invalid_input_changes_nothing(harness: StoreHarness) -> None:
    store, ids = harness.component, harness.add_entries(harness.capacity)
    before, key = get_contents(store), harness.sample_input(1)
    invalid_calls: dict[str, Callable[[], object]] = {
        "a NaN key": lambda: store.add(key * torch.nan, **harness.sample_payload(1)),
        "a key of the wrong width": lambda: store.add(key.repeat(1, 2), **harness.sample_payload(1)),
        "a NaN query": lambda: store.search(key * torch.nan, 1),
        "an unknown id": lambda: store.remove([int(ids[0]), -1]),
    }
    for name, invalid_call in invalid_calls.items():
        with suppress(KeyError, ValueError):
            invalid_call()
            require_condition(False, f"{name} raised no error")
        require_condition(all(map(torch.equal, before, get_contents(store))), f"{name} changed the store")


def check_store_round_trip(harness: StoreHarness) -> None:
    restored = deepcopy(harness)
    for count in (harness.capacity, 1):
        harness.add_entries(count)
        harness.component.search(harness.sample_input(ROW_COUNT), 1)
    copy_state_dict(harness, restored)
    for copy in (harness, restored):
        torch.manual_seed(1)
        for _ in range(3):
            copy.add_entries(1)
    equal = all(map(torch.equal, get_contents(harness.component), get_contents(restored.component)))
    require_condition(equal, "a loaded store continues differently; some state is missing from state_dict")


def check_causal_search_equals_stepwise(harness: StoreHarness) -> None:
    store, keys = harness.component, harness.sample_input(ROW_COUNT)
    batched = store.causal_search(keys[None])
    for trial, key in enumerate(keys.split(1)):
        stepwise = store.search(key, ROW_COUNT - 1)
        require_condition(
            are_close(batched.scores[0, trial], stepwise.scores[0]), f"the two searches differ at trial {trial}"
        )
        store.add(key, **harness.sample_payload(1))
