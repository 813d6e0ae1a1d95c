"""The `Source` for each kind of data: a Dataset, a DataLoader of one, and a stream."""

import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from copy import copy
from itertools import batched, chain, count, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from metacog import randomness

from .data import Examples
from .leaks import Summary, hash_rows
from .per_seed import call_per_seed
from .sources import (
    FULL_SCAN,
    MAX_SLOT_COUNT,
    SAMPLE_SCAN,
    SCAN_ROW_BYTES,
    Source,
    derive_seed,
    iter_seeded,
)

CHUNK_BATCH_COUNT = 256  # a DataLoader is restarted this often, so that resuming rereads no more batches
MAX_CACHE_BYTES = 2**26  # of a stream, which each share would otherwise read and verify at every pass
RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
LOADER_OPTIONS = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context")


def get_tensors(dataset: Any) -> Sequence[Tensor] | None:
    """The columns of a `TensorDataset`, or of a `Subset` of one, unless a subclass changes its items."""
    if type(dataset) is Subset and (tensors := get_tensors(dataset.dataset)):
        return [tensor[torch.as_tensor(dataset.indices, dtype=torch.long)] for tensor in tensors]
    return dataset.tensors if type(dataset).__getitem__ is TensorDataset.__getitem__ else None


class IndexedSource(Source):
    """A map-style dataset, alone or in a DataLoader."""

    row_count: int

    def scan_data(self, limit: int) -> Summary:
        if not (isinstance(self.dataset, Sized) and len(self.dataset)):
            raise ValueError(f"{self.name}: must have examples and `__len__`, or be an IterableDataset.")
        self.row_count = len(self.dataset)
        self.slot_count = self.row_count if self.examples else min(self.row_count, MAX_SLOT_COUNT)
        return Summary(self.iter_scanned(limit))

    def iter_scanned(self, limit: int) -> Iterator[Examples]:
        if self.examples:
            return iter([self.examples])
        indices = self.list_indices()
        weight = 1 + self.read_rows(indices[:1]).inputs.nbytes // SCAN_ROW_BYTES
        if len(indices) > max(16, limit // weight):
            indices = random.Random(0).sample(indices, min(len(indices), max(16, SAMPLE_SCAN // weight)))
        return (self.read_rows(batch, self.scan_seed) for batch in batched(indices, self.batch_size))

    def read_rows(self, indices: Sequence[int], seed: int = 0) -> Examples:
        """Augmentation is seeded by `indices` and `seed`, so that it repeats and leaves training's draws alone."""
        with randomness.use_seed(derive_seed(seed, *indices)):
            items = list(map(self.dataset.__getitem__, indices))
            try:
                batch = (self.data.collate_fn if isinstance(self.data, DataLoader) else default_collate)(items)
            except (TypeError, RuntimeError) as error:
                raise ValueError(f"{self.name}: its items cannot be collated into a batch: {error}") from None
        return self.convert_batch(batch)


class DatasetSource(IndexedSource):
    """A Dataset, sampled with replacement. A `TensorDataset` is indexed in memory, and any other is read lazily."""

    def scan_data(self, limit: int) -> Summary:
        if tensors := get_tensors(self.data):
            self.examples = self.convert_batch(tensors)
        return super().scan_data(limit)

    def select_slots(self, slots: Tensor, seed: int = 0) -> Examples:
        """One example from each of `slots`."""

        def read_slots(_: int, slots: Tensor) -> Examples:
            generator = random.Random(derive_seed(seed, *slots.tolist()))
            indices = [generator.randrange(slot, self.row_count, self.slot_count) for slot in slots.tolist()]
            return self.read_rows(indices, seed)

        if self.examples:
            return self.examples.select_rows(slots.cpu())
        return Examples(*call_per_seed(read_slots, slots))

    def read_batch(self, slots: Tensor, index: int, is_endless: bool = True) -> Examples:
        return self.select_slots(slots[torch.randint(len(slots), (self.batch_size,), device=slots.device)], index)

    def iter_pass(self, slots: Tensor) -> Iterator[Examples]:
        return map(self.select_slots, slots.split(self.batch_size))


class LoaderSource(IndexedSource):
    """A DataLoader of a map-style dataset. Its sampler's indices are filtered by share, before items are read."""

    def scan_data(self, limit: int) -> Summary:
        self.batch_size = self.data.batch_size or len(next(iter_seeded(self.data.batch_sampler, 0)))
        return super().scan_data(limit)

    def iter_indices(self) -> Iterator[int]:
        """One pass of the sampler. `RANDOM_SAMPLERS` use the global generator, which `iter_seeded` controls."""
        batch_sampler = copy(self.data.batch_sampler)
        if isinstance(getattr(batch_sampler, "sampler", None), RANDOM_SAMPLERS):
            batch_sampler.sampler = copy(batch_sampler.sampler)
            batch_sampler.sampler.generator = None
        return map(int, chain.from_iterable(batch_sampler))

    def iter_distinct_indices(self) -> Iterator[int]:
        """Each example once, in the sampler's order. A sampler with replacement repeats some and omits others."""
        seen = set()
        for index in chain(islice(self.iter_indices(), self.row_count), self.list_indices()):
            if index not in seen:
                seen.add(index)
                yield index

    def list_indices(self) -> Sequence[int]:
        """A sampler may exclude rows, such as a validation set."""
        if isinstance(self.data.sampler, WeightedRandomSampler):
            return self.data.sampler.weights.nonzero()[:, 0].tolist()
        if self.data.batch_size and isinstance(self.data.sampler, Sized) and len(self.data.sampler) == self.row_count:
            return range(self.row_count)
        with randomness.use_seed(0):
            return sorted(set(islice(self.iter_indices(), MAX_SLOT_COUNT)))

    def iter_batches(self, slots: Tensor, seed: int, start: int, is_endless: bool) -> Iterator[Examples]:
        is_included = self.mark_slots(slots)
        all_passes = (self.iter_indices() for _ in count()) if is_endless else [self.iter_distinct_indices()]
        passes = ((i for i in indices if is_included[i % self.slot_count]) for indices in all_passes)
        index_batches = map(list, batched(chain_passes(passes, self.name), self.batch_size))
        chunks = enumerate(iter_seeded(batched(index_batches, CHUNK_BATCH_COUNT), seed))
        options = {option: getattr(self.data, option) for option in LOADER_OPTIONS}
        for index, chunk in islice(chunks, start // CHUNK_BATCH_COUNT, None):
            batches = iter_seeded(DataLoader(self.dataset, batch_sampler=chunk, **options), derive_seed(seed, index, 0))
            yield from map(self.convert_batch, islice(batches, max(0, start - index * CHUNK_BATCH_COUNT), None))


class StreamSource(Source):
    """An `IterableDataset`, or any iterable of batches. It can be split only if it ends and every pass is the same."""

    cached_batches: Sequence[Examples] = ()

    def scan_data(self, limit: int) -> Summary:
        summary, second = (Summary(self.iter_scanned(SAMPLE_SCAN, seed)) for seed in range(2))
        is_repeatable = np.array_equal(summary.keys, second.keys)
        if self.row_count is None and (is_repeatable or limit == FULL_SCAN):
            summary = Summary(self.iter_scanned(FULL_SCAN))
        if not (is_repeatable and self.row_count):
            cause = f"has not ended after {len(summary.keys):,} rows" if is_repeatable else "shuffles or augments"
            self.split_error = f"it is an iterable that {cause}. Use a map-style Dataset"
        self.slot_count = self.row_count or 1
        return summary

    def iter_all(self, seed: int) -> Iterator[Examples]:
        loader = DataLoader(self.data, self.batch_size) if isinstance(self.data, Dataset) else self.data
        if isinstance(loader, DataLoader):
            loader = copy(loader)
            loader._iterator = None  # with `persistent_workers`, two shares would otherwise use one iterator
        return chain_passes([map(self.convert_batch, iter_seeded(loader, seed))], self.name)

    def iter_scanned(self, limit: int, seed: int = 0) -> Iterator[Examples]:
        row_count = weighted_count = 0
        for batch in self.iter_all(self.scan_seed + seed):
            if weighted_count >= limit:
                return
            if not row_count:
                self.batch_size = batch.row_count
            row_count += batch.row_count
            weighted_count += batch.row_count + batch.inputs.nbytes // SCAN_ROW_BYTES
            yield batch
        self.row_count = row_count

    def iter_verified(self, seed: int) -> Iterator[Examples]:
        """One pass, which must equal the scanned one. It is kept in `cached_batches` if it is small enough."""
        batches, start, byte_count = [], 0, 0
        for batch in self.iter_all(seed):
            expected = self.summary.keys[start : start + batch.row_count]
            if not np.array_equal(hash_rows(batch.inputs) + batch.labels.numpy(), expected):
                raise ValueError(f"{self.name}: cannot be split, since its passes differ after row {start:,}.")
            start, byte_count = start + batch.row_count, byte_count + batch.inputs.nbytes
            if byte_count <= MAX_CACHE_BYTES:
                batches.append(Examples(*map(torch.clone, batch)))  # the stream may reuse its tensors
            yield batch
        self.cached_batches = batches if byte_count <= MAX_CACHE_BYTES else ()

    def iter_included(self, slots: Tensor, seed: int) -> Iterator[Examples]:
        """One pass over the rows in `slots`."""
        is_included, start, is_split = self.mark_slots(slots), 0, len(slots) < self.slot_count
        for batch in (self.cached_batches or self.iter_verified(seed)) if is_split else self.iter_all(seed):
            if len(rows := is_included[np.arange(start, start + batch.row_count) % self.slot_count].nonzero()[0]):
                yield batch.select_rows(torch.from_numpy(rows))
            start += batch.row_count

    def iter_batches(self, slots: Tensor, seed: int, start: int, is_endless: bool) -> Iterator[Examples]:
        passes = (self.iter_included(slots, derive_seed(seed, index)) for index in (count() if is_endless else [0]))
        parts = chain_passes(passes, self.name)
        return islice(regroup_rows(parts, self.batch_size), start, None)


def regroup_rows(parts: Iterable[Examples], batch_size: int) -> Iterator[Examples]:
    """The rows of `parts` in batches of `batch_size`. A batch ends early where the inputs' shape changes."""
    for _, group in groupby(parts, lambda part: part.inputs.shape[1:]):
        rest = None
        for part in group:
            rest = part if rest is None else Examples(*map(torch.cat, zip(rest, part, strict=True)))
            while rest.row_count >= batch_size:
                yield rest.select_rows(slice(batch_size))
                rest = rest.select_rows(slice(batch_size, None))
        if rest is not None and rest.row_count:
            yield rest


def chain_passes[Item](passes: Iterable[Iterator[Item]], name: str) -> Iterator[Item]:
    """The items of all `passes`. An empty pass is refused, since endless passes would then never yield."""
    for items in passes:
        if (first := next(items, None)) is None:
            raise ValueError(f"{name}: must have examples for each share, and be iterable more than once.")
        yield first
        yield from items


def split_by_class(data: Any, classes: Sequence[int], name: str) -> tuple[Subset, Subset]:
    """The examples of `data` whose label is not in `classes`, and those whose label is."""
    if isinstance(data, IterableDataset) or not (isinstance(data, Dataset) and isinstance(data, Sized)):
        raise ValueError(f"novel_classes: needs {name} to be a map-style Dataset, got a {type(data).__name__}.")
    if not (tensors := get_tensors(data)) and len(data) > FULL_SCAN:
        raise ValueError(f"novel_classes: reads every label, up to {FULL_SCAN:,}, and {name} has {len(data):,}.")
    with randomness.use_seed(0):
        labels = tensors[-1] if tensors else [data[index][1] for index in range(len(data))]
    is_novel = np.isin(np.ravel(labels), classes)
    return Subset(data, np.flatnonzero(~is_novel).tolist()), Subset(data, np.flatnonzero(is_novel).tolist())


def open_source(data: Any, name: str, is_for_default_network: bool, batch_size: int) -> Source:
    """The `Source` that suits the type of `data`."""
    arguments = data, name, is_for_default_network, batch_size
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return DatasetSource(*arguments)
    is_plain_loader = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
    if is_plain_loader and data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset):
        return LoaderSource(*arguments)
    return StreamSource(*arguments)
