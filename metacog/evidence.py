"""What an `EpisodicStore` tells the wager: how far the nearest stored trial is, and how its neighbours turned out."""

from typing import Any

import torch
from torch import Tensor, distributed

from .components import EpisodicStore

EVIDENCE_SIZE = 2
NEIGHBOUR_COUNT = 10
DEFAULT_CAPACITY = 10_000  # for a store without `capacity`, whose searches would otherwise slow down at every update
MAX_MAGNITUDE, MIN_MAGNITUDE = 1e15, 1e-9  # within these, a key's squared length is finite and nonzero in float32


def to_keys(store: EpisodicStore, features: Tensor) -> Tensor:
    """The store refuses non-finite keys, which a diverged seed has, and zero keys under the cosine."""
    keys = features.detach().float().nan_to_num().clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    return keys + MIN_MAGNITUDE if store.metric == "cosine" else keys


def retrieve_neighbours(store: EpisodicStore, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distances and outcomes of the nearest entries, and which are not padding: `(row_count, neighbour_count)`."""
    hits = store.search(to_keys(store, features), min(NEIGHBOUR_COUNT, len(store)))
    outcomes = store.get(hits.ids.where(hits.mask, hits.ids.max()), "outcome")["outcome"].to(features.device)
    return 1 - hits.scores if store.metric == "cosine" else hits.scores, outcomes, hits.mask


def retrieve_evidence(store: EpisodicStore, features: Tensor, answers: Tensor | None) -> Tensor:
    """Shape `(row_count, 2)`: log(1 + distance to the nearest entry), and the neighbours' agreement.

    Agreement is the share of neighbours whose outcome equals `answers`; without `answers`, their mean outcome.
    Both columns are zero while the store is empty.
    """
    if not len(store):
        return torch.zeros(len(features), EVIDENCE_SIZE, device=features.device)
    distances, outcomes, mask = retrieve_neighbours(store, features)
    agrees = outcomes if answers is None else outcomes == answers[:, None]
    agreement = (agrees * mask).sum(1) / mask.sum(1).clamp(min=1)
    return torch.stack([distances[:, 0].sign() * distances[:, 0].abs().log1p(), agreement], dim=1)


def store_outcomes(store: EpisodicStore, features: Tensor, outcomes: Tensor) -> None:
    """Add a batch. Under DDP every rank adds the batches of all, since a checkpoint holds only rank 0's store."""
    batches: list[Any] = [(to_keys(store, features).cpu(), outcomes.detach().float().cpu())]
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_gather_object(batches := batches * distributed.get_world_size(), batches[0])
    capacity = store.capacity or DEFAULT_CAPACITY
    keys, outcomes = (torch.cat(column)[-capacity:] for column in zip(*batches, strict=True))
    store.add(keys, outcome=outcomes)
    if len(store) > capacity:
        store.remove(store.evict(len(store) - capacity))
