"""What the classifier needs from any data: a scan before training, and batches from one share.

An example's slot is its index, or its position in a stream, modulo `slot_count`. A share is a tensor of slots.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from metacog import randomness

from .data import MAX_CLASS_COUNT, Examples, convert_batch
from .leaks import Summary
from .per_seed import call_per_seed

MAX_SLOT_COUNT = 2**20  # so that memory does not grow with the length of a lazy dataset
FULL_SCAN, SAMPLE_SCAN = 2**17, 4096  # limits on the rows that are read before training
SCAN_ROW_BYTES = 2**14  # a larger row counts as several towards those limits


def derive_seed(*values: int) -> int:
    """A 32-bit seed that is the same in every process."""
    return hash(values) % 2**32


def iter_seeded[Item](items: Iterable[Item], seed: int) -> Iterator[Item]:
    """Produce each item under a seed of its own, so that shuffling and augmentation repeat on resuming."""
    iterator = None
    for index in count():
        with randomness.use_seed(derive_seed(seed, index)):
            iterator = iter(items) if iterator is None else iterator
            item = next(iterator, None)
        if item is None:
            return
        yield item


class Source:
    """The examples of `data`. The `slots` that its methods take may differ between a cohort's seeds.

    Args:
        data: A Dataset, a DataLoader or an iterable of batches.
        name: The parameter that supplied `data`, for error messages.
        is_for_default_network: Then integer inputs become floats, and every label is read, to count the classes.
        batch_size: The batch size for a Dataset.

    Attributes:
        row_count: The length of the data; None for a stream whose end was not reached.
        examples: All of the data, if they are tensors in memory.
        split_error: Why shares of the data would overlap; empty if they would not.
        logit_count: The bound on labels, since one that was not scanned may exceed the network's.
    """

    row_count: int | None = None
    examples: Examples | None = None
    slot_count = 1
    split_error = ""
    logit_count = MAX_CLASS_COUNT

    def __init__(self, data: Any, name: str, is_for_default_network: bool, batch_size: int) -> None:
        self.data, self.name, self.batch_size = data, name, batch_size
        self.as_floats = is_for_default_network
        self.dataset: Any = data.dataset if isinstance(data, DataLoader) else data
        self.scan_seed = derive_seed(*name.encode())  # two sources that generate random examples must not look alike
        self.iterators: dict[tuple[int, ...], Iterator[Examples]] = {}
        self.summary = self.scan_data(FULL_SCAN if is_for_default_network else SAMPLE_SCAN)
        if copy_count := self.summary.count_copies():
            self.split_error = (
                f"{copy_count:,} of {len(self.summary.keys):,} rows read are copies of other rows. Remove them"
            )

    def scan_data(self, limit: int) -> Summary:
        """Read the data before training, and set `row_count` and `slot_count`."""
        raise NotImplementedError

    def list_indices(self) -> Sequence[int]:
        """The indices of the examples; in a stream without a known end, of those that were scanned."""
        return range(self.row_count or len(self.summary.keys))

    def iter_scanned(self, limit: int) -> Iterator[Examples]:
        """Every example if there are at most `limit`, and otherwise a sample. It is the same on every call."""
        raise NotImplementedError

    def iter_batches(self, slots: Tensor, seed: int, start: int, is_endless: bool) -> Iterator[Examples]:
        """One seed's batches of endless passes or of one, from the batch with the index `start`."""
        raise NotImplementedError

    def read_batch(self, slots: Tensor, index: int, is_endless: bool = True) -> Examples:
        """Batch `index` of endless passes over `slots`, or of one pass. Beyond its end, a batch has no rows."""

        def read_next(_: int, slots: Tensor) -> Examples:
            seed = derive_seed(is_endless, len(slots), *slots[:16].tolist())
            iterator = self.iterators.pop((seed, index), None)
            iterator = iterator or self.iter_batches(slots.cpu(), seed, index, is_endless)
            self.iterators[seed, index + 1] = iterator
            return next(iterator, Examples(torch.empty(0), torch.empty(0)))

        return Examples(*call_per_seed(read_next, slots))

    def iter_pass(self, slots: Tensor) -> Iterator[Examples]:
        """Each example in `slots` once."""
        return takewhile(lambda batch: batch.row_count, (self.read_batch(slots, i, is_endless=False) for i in count()))

    def mark_slots(self, slots: Tensor) -> np.ndarray:
        """Shape `(slot_count,)`: whether each slot is among `slots`."""
        return np.bincount(slots.numpy(), minlength=self.slot_count) > 0

    def convert_batch(self, batch: Any) -> Examples:
        return Examples(*(column.cpu() for column in convert_batch(batch, self.name, self.as_floats, self.logit_count)))

    def get_origin(self) -> tuple[Any, np.ndarray]:
        """The dataset below any `Subset`, and the examples' indices in it. Augmentation changes neither."""
        dataset, indices = self.dataset, np.array(self.list_indices()[:MAX_SLOT_COUNT])
        while isinstance(dataset, Subset):
            indices = np.asarray(dataset.indices)[indices]
            dataset = dataset.dataset
        return dataset, indices

    def has_same_examples(self, other: "Source") -> bool:
        (dataset, indices), (other_dataset, other_indices) = self.get_origin(), other.get_origin()
        has_same_origin = dataset is other_dataset and np.array_equal(indices, other_indices)
        return has_same_origin or np.array_equal(self.summary.keys, other.summary.keys)

    def check_overlap(self, other: "Source") -> None:
        """Refuse `other` if it shares examples with this source, by their origin or by their content."""
        (dataset, indices), (other_dataset, other_indices) = self.get_origin(), other.get_origin()
        if self.has_same_examples(other):
            raise ValueError(f"{other.name}: is the same as {self.name}, and shares all {len(indices):,} rows with it.")
        shared_count = int(np.isin(other_indices, indices).sum()) if dataset is other_dataset else 0
        row_count = len(other_indices if shared_count else other.summary.keys)
        if shared_count := shared_count or self.summary.count_copies(other.summary):
            raise ValueError(
                f"{other.name}: {shared_count:,} of its {row_count:,} rows are also in {self.name}, so training "
                "examples would count as unseen. Remove them from one of the two."
            )
