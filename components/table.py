"""Rows with stable ids, packed in CPU tensors so that a column can be searched as one array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

TOMBSTONE = -1


def ensure_capacity(column: Tensor, used_count: int, required_count: int, max_count: int | None = None) -> Tensor:
    """`column`, or a copy of its first `used_count` rows in a tensor with at least `required_count` rows."""
    if required_count <= len(column):
        return column
    size = max(required_count, 2 * len(column))  # rows that are never written take no memory
    with torch.inference_mode(False):  # otherwise it could not be written after that mode ends
        larger = column.new_empty((size if max_count is None else min(size, max_count), *column.shape[1:]))
    larger[:used_count] = column[:used_count]
    return larger


class Table:
    """Adding, finding and removing a row each take amortised constant or logarithmic time.

    A removed row's slot is filled with the last row. The index lists (id, slot) by ascending id; removed ids stay
    in it, with the slot `TOMBSTONE`, until they are half of it.
    """

    def __init__(self, capacity: int | None) -> None:
        self.capacity, self.size, self.next_id = capacity, 0, 0
        self.columns = {"id": torch.empty(0, dtype=torch.int64, device="cpu")}
        self.rebuild_index()

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name][: self.size]

    @torch.inference_mode(False)
    def rebuild_index(self) -> None:
        self.index_ids, self.index_slots = self["id"].sort()
        self.index_size, self.first_live_position = self.size, 0
        self.search_index: Any = None
        """A cache for the table's owner, which is reset whenever rows are added or removed."""

    def find_slots(self, ids: Tensor) -> Tensor:
        return self.index_slots[self.find_positions(ids)]

    def find_positions(self, ids: Tensor) -> Tensor:
        """The position of each id in the index. NumPy's operations have a fraction of torch's fixed cost."""
        index_ids, keys = self.index_ids.numpy()[: self.index_size], ids.numpy().ravel()
        positions, is_unknown = np.minimum(index_ids.searchsorted(keys), self.index_size - 1), np.ones(len(keys), bool)
        if self.index_size:
            is_unknown = (index_ids[positions] != keys) | (self.index_slots.numpy()[positions] == TOMBSTONE)
        if is_unknown.any():
            raise KeyError(f"The store has no entry with id {keys[is_unknown][0]}.")
        return torch.from_numpy(positions.reshape(ids.shape))

    def find_oldest_ids(self, count: int) -> Tensor:
        window_size = count
        while True:
            start = self.first_live_position
            stop = min(start + window_size, self.index_size)
            positions = (self.index_slots[start:stop] != TOMBSTONE).nonzero()[:, 0] + start
            if len(positions) >= count or stop == self.index_size:
                self.first_live_position = int(positions[0]) if len(positions) else start
                return self.index_ids[positions[:count]]
            window_size *= 4

    def append_rows(self, rows: Mapping[str, Tensor], count: int) -> Tensor:
        ids, end = torch.arange(self.next_id, self.next_id + count, device="cpu"), self.size + count
        for name, values in {"id": ids, **rows}.items():
            column = ensure_capacity(self.columns.get(name, values[:0]), self.size, end, self.capacity)
            column[self.size : end], self.columns[name] = values, column
        start, stop = self.index_size, self.index_size + count
        self.index_ids = ensure_capacity(self.index_ids, start, stop)
        self.index_slots = ensure_capacity(self.index_slots, start, stop)
        self.index_ids[start:stop], self.index_slots[start:stop] = ids, torch.arange(self.size, end, device="cpu")
        self.size, self.index_size, self.next_id = end, stop, self.next_id + count
        self.search_index = None
        return ids

    def remove_rows(self, ids: Tensor) -> None:
        """`ids` are distinct."""
        positions, end = self.find_positions(ids), self.size - len(ids)
        freed_slots = self.index_slots[positions]
        tail_slots = torch.arange(end, self.size, device="cpu")
        destinations, sources = freed_slots[freed_slots < end], tail_slots[~torch.isin(tail_slots, freed_slots)]
        self.index_slots[self.find_positions(self["id"][sources])] = destinations
        self.index_slots[positions] = TOMBSTONE
        for column in self.columns.values():
            column[destinations] = column.index_select(0, sources)
        self.size, self.search_index = end, None
        if self.index_size > 2 * self.size:
            self.rebuild_index()

    def get_state(self) -> dict[str, Any]:
        return {"next_id": self.next_id, "columns": {name: self[name].clone() for name in self.columns}}

    @torch.inference_mode(False)
    def set_state(self, state: Mapping[str, Any]) -> None:
        self.columns = {name: column.to("cpu", copy=True) for name, column in state["columns"].items()}
        self.size, self.next_id = len(self.columns["id"]), state["next_id"]
        self.rebuild_index()
