from collections.abc import Mapping
from copy import deepcopy
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from . import neighbours
from .arguments import Count, checked
from .inverted_index import MAX_EXACT_SIZE, build_inverted_index, search_inverted_index
from .kernels import ranking
from .neighbours import Hits
from .table import Table

STATE_FORMAT = 1
RESERVED_COLUMNS = ("id", "ids", "keys", "directions")

Column = torch.dtype | tuple[torch.dtype, int | tuple[int, ...]]


class EpisodicStore(nn.Module):
    """Entries that are retrieved by the similarity of their keys. Ids increase, and are never reused.

    Override `evict` to choose what is removed at capacity, and `score` for another similarity. Entries stay on the
    CPU, and no gradient flows through them.

    Args:
        dim: The width of a key.
        metric: "l2" scores by squared distance, lowest first; "cosine" by cosine, highest first.
        fields: The payload's columns, each a dtype or (dtype, shape). By default the first `add` defines them.
        capacity: The maximum number of entries.
        backend: The library that searches. Both return the same result. An overridden `score` is searched in torch.
        threads: faiss's thread count during a search.
        probes: Makes faiss's search for the `k` nearest approximate above 8,192 entries: only this many clusters of
            entries are scanned. The clusters are rebuilt after any `add` or `remove`, so fill the store first.

    Example:
        >>> store = EpisodicStore(dim=2)
        >>> store.add([[0, 0], [3, 4], [0, 0]], reward=[1, 2, 3])
        tensor([0, 1, 2])
        >>> hits = store.search([[0, 1]], k=3, threshold=10)
        >>> hits.ids, store.gather(hits)["reward"]
        (tensor([[ 0,  2, -1]]), tensor([[1, 3, 0]]))
    """

    @checked
    def __init__(
        self,
        dim: Count,
        metric: Literal["l2", "cosine"] = "l2",
        fields: Mapping[str, Column] | None = None,
        capacity: Count | None = None,
        backend: Literal["faiss", "torch"] = "faiss",
        threads: Annotated[int, Field(ge=1, le=1024)] = 1,
        probes: Count | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.metric, self.capacity, self.backend, self.threads = dim, metric, capacity, backend, threads
        self.probes, self._table = probes, Table(capacity)
        if fields is not None:
            self.add(torch.empty(0, dim), **{name: create_empty_column(column) for name, column in fields.items()})

    def evict(self, count: int) -> Tensor:
        """The ids of `count` entries to remove, so that new ones fit: by default the oldest."""
        return self._table.find_oldest_ids(count)

    def score(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Shape `(query_count, key_count)`. Lower is closer if `metric` is "l2", and higher if it is "cosine"."""
        return neighbours.compute_scores(queries, keys, self.metric == "cosine")

    def __len__(self) -> int:
        return self._table.size

    def __bool__(self) -> bool:
        return True  # as every module is, empty or not

    @property
    def ids(self) -> Tensor:
        """Every entry's id, oldest first."""
        return self._table["id"].sort().values

    def add(self, keys: Any, **payload: Any) -> Tensor:
        """Add `keys`, of shape `(row_count, dim)`, with a row of each payload column for each. Returns their ids."""
        keys = self._validate_vectors("keys", keys)
        if self.capacity is not None and len(keys) > self.capacity:
            raise ValueError(f"keys: {len(keys):,} rows are more than the capacity, {self.capacity:,}.")
        if reserved := payload.keys() & RESERVED_COLUMNS:
            raise ValueError(f"{reserved.pop()!r} is a reserved column name. Give the field another.")
        if "keys" in self._table.columns and payload.keys() != set(self._fields):
            raise ValueError(f"The store's fields are {self._fields}, and {list(payload)} were given.")
        rows = {"keys": keys} | {
            name: self._validate_column(name, values, len(keys)) for name, values in payload.items()
        }
        if self.metric == "cosine":
            rows["directions"] = torch.from_numpy(ranking.normalise_rows(keys.numpy()))
        if self.capacity is not None and (excess := len(self) + len(keys) - self.capacity) > 0:
            if len(evicted_ids := to_id_tensor(self.evict(excess)).unique()) != excess:
                raise ValueError(f"evict({excess}) must return {excess} distinct ids, and gave {len(evicted_ids)}.")
            self._table.remove_rows(evicted_ids)
        return self._table.append_rows(rows, len(keys))

    def search(self, queries: Any, k: int | None, threshold: float | None = None) -> Hits:
        """Find the nearest entries. Unless `probes` applies, the result is exact, with equal scores ordered by id.

        Args:
            queries: Shape `(query_count, dim)`. The result is on their device.
            k: The width of the result. With None, it is the greatest number of matches that a query has.
            threshold: Only entries with a strictly better score match.
        """
        if k is not None and k < 1:
            raise ValueError(f"k is {k}, and must be at least 1, or None for every match.")
        if threshold is not None and np.isnan(threshold):
            raise ValueError("threshold is NaN.")
        hits = self._search_cpu(self._validate_vectors("queries", queries), k, threshold)
        if isinstance(queries, Tensor) and not queries.is_cpu:
            return Hits(*(tensor.to(queries.device) for tensor in hits))
        return hits

    def get(self, ids: Any, *names: str) -> dict[str, Tensor]:
        """Copies of the entries' "keys" and payload, or of the named columns, shaped like `ids`."""
        slots = self._table.find_slots(to_id_tensor(ids))
        if "keys" not in self._table.columns:
            return {"keys": torch.empty(*slots.shape, self.dim)}
        columns = {name: self._table[name] for name in names or ("keys", *self._fields)}
        return {  # several times faster than indexing
            name: column.index_select(0, slots.flatten()).view((*slots.shape, *column.shape[1:]))
            for name, column in columns.items()
        }

    def gather(self, hits: Hits) -> dict[str, Tensor]:
        """`get` for the result of a search, on its device, with zeros for the padding."""
        gathered = {}
        for name, values in self.get(hits.ids[hits.mask]).items():
            gathered[name] = values.new_zeros((*hits.mask.shape, *values.shape[1:]), device=hits.mask.device)
            gathered[name][hits.mask] = values.to(hits.mask.device)
        return gathered

    def update(self, ids: Any, **payload: Any) -> None:
        """Overwrite the fields in `payload`, which have a row for each of `ids` or one value for all."""
        slots = self._table.find_slots(to_id_tensor(ids).flatten())
        if unknown := payload.keys() - self._fields:
            raise ValueError(f"The store's fields are {self._fields}, which {unknown.pop()!r} is not among.")
        if len(slots.unique()) < len(slots):
            raise ValueError("ids: an id is given twice, so its new values are ambiguous.")
        columns = {name: self._validate_column(name, values, len(slots)) for name, values in payload.items()}
        for name, values in columns.items():
            self._table[name][slots] = values

    def remove(self, ids: Any) -> None:
        """Remove the entries with these ids. An unknown id raises `KeyError`, and nothing is removed."""
        self._table.remove_rows(to_id_tensor(ids).unique())

    def clear(self) -> None:
        """Remove every entry. The fields are kept."""
        self.remove(self._table["id"])

    def causal_search(self, keys: Tensor, threshold: float | None = None) -> Hits:
        """What each trial of each episode would find, if every trial searched an empty store and was then added.

        `keys` has the shape `(episode_count, trial_count, dim)`, and the result `(episode_count, trial_count,
        trial_count − 1)`, with trial indices as its ids. The store's own entries are not searched.
        """
        if keys.dim() != 3 or not keys.shape[1]:
            raise ValueError(f"keys must be [episodes, trials, {self.dim}], not {list(keys.shape)}.")
        self._validate_vectors("keys", keys.flatten(0, 1))
        keys, trial_count = keys.detach().float(), keys.shape[1]
        evicts = self.capacity is not None and self.capacity < trial_count - 1
        if self._overrides_any("add", "search") or (evicts and self._overrides_any("evict")):
            episodes = [self._search_stepwise(episode, threshold) for episode in keys]
            return Hits(*map(torch.stack, zip(*episodes, strict=True)))
        with torch.no_grad(), torch.autocast(keys.device.type, enabled=False):
            scores = torch.vmap(self.score)(keys, keys)[..., :-1]
        positions = torch.arange(trial_count, device=keys.device)
        lags, is_cosine = positions[:, None] - positions[:-1], self.metric == "cosine"
        is_stored = (lags > 0) & (lags <= (self.capacity or trial_count))
        mask = neighbours.apply_threshold(scores, threshold, is_cosine) & is_stored
        return neighbours.sort_hits(positions[:-1].expand_as(scores), scores, mask, is_cosine)

    def copy_empty(self) -> "EpisodicStore":
        """A copy of this store without its entries and fields, whose ids start from 0."""
        return deepcopy(self, {id(self._table): Table(self.capacity)})

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "dim": self.dim, "metric": self.metric} | self._table.get_state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, expected in {"format": STATE_FORMAT, "dim": self.dim, "metric": self.metric}.items():
            if state[name] != expected:
                raise ValueError(f"The saved store has the {name} {state[name]}, and this one {expected}.")
        if self.capacity is not None and (size := len(state["columns"]["id"])) > self.capacity:
            raise ValueError(f"The saved store has {size:,} entries, more than the capacity, {self.capacity:,}.")
        self._table.set_state(state)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, metric={self.metric!r}, capacity={self.capacity}, entries={len(self)}"

    @property
    def _fields(self) -> list[str]:
        return [name for name in self._table.columns if name not in RESERVED_COLUMNS]

    def _overrides_any(self, *names: str) -> bool:
        return any(getattr(getattr(self, name), "__func__", None) is not vars(EpisodicStore)[name] for name in names)

    def _search_cpu(self, queries: Tensor, k: int | None, threshold: float | None) -> Hits:
        columns, size, is_cosine = self._table.columns, len(self), self.metric == "cosine"
        if not (size and len(queries)):
            scores = queries.new_zeros(len(queries), k or 0)
            return Hits(scores.long() - 1, scores, scores.bool())
        keys, ids = columns["keys"].numpy()[:size], columns["id"].numpy()[:size]
        search = neighbours.Search(keys, ids, is_cosine, k, threshold)
        if self.backend == "torch" or self._overrides_any("score") or (k is None and threshold is None):
            return search.run_scoring(queries, self.score)
        if self.probes and k and size > MAX_EXACT_SIZE:
            if self._table.search_index is None:
                self._table.search_index = build_inverted_index(keys, ids, is_cosine, self.threads)
            return search_inverted_index(self._table.search_index, search, queries.numpy(), self.probes, self.threads)
        index = columns["directions"].numpy()[:size] if is_cosine else keys
        return search.run_faiss(queries.numpy(), index, self.threads)

    def _search_stepwise(self, episode: Tensor, threshold: float | None) -> Hits:
        store, hits = self.copy_empty(), []
        for key in episode.split(1):
            hits.append(store.search(key, None, threshold))
            store.add(key)
        return neighbours.pad_hits(neighbours.concatenate_hits(hits), len(episode) - 1)

    def _validate_vectors(self, name: str, values: Any) -> Tensor:
        vectors = to_cpu_tensor(values).float().contiguous()
        if vectors.dim() != 2 or vectors.shape[1] != self.dim:
            raise ValueError(f"{name} must be [rows, {self.dim}], not {list(vectors.shape)}.")
        least_norm, greatest_norm = ranking.compute_norm_range(vectors.numpy())
        if greatest_norm > neighbours.MAX_FLOAT32:
            raise ValueError(f"{name} must have finite squared norms in float32, and have a NaN or an infinity.")
        if self.metric == "cosine" and least_norm == 0:
            raise ValueError(f"{name} include a zero vector, which has no cosine.")
        return vectors

    def _validate_column(self, name: str, values: Any, count: int) -> Tensor:
        """`count` rows in the field's dtype. A scalar is broadcast to all of them."""
        given = to_cpu_tensor(values)
        column = self._table.columns.get(name, given)
        shape = (count, *column.shape[1:])
        if given.dim() and given.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(given.shape)}.")
        converted = given.to(column.dtype)
        if not (column.is_floating_point() or torch.equal(converted.to(given.dtype), given)):
            raise ValueError(f"{name} holds {column.dtype}, which cannot represent the values given.")
        return converted.expand(shape)


def to_cpu_tensor(values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.from_numpy(np.array(values))
    return (values.detach() if values.requires_grad else values).cpu()


def to_id_tensor(values: Any) -> Tensor:
    ids = to_cpu_tensor(values)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise ValueError(f"ids must be integers, not {ids.dtype}.")
    return ids.long()


def create_empty_column(column: Column) -> Tensor:
    dtype, shape = column if isinstance(column, tuple) else (column, ())
    return torch.empty(0, *np.atleast_1d(shape), dtype=dtype)
