"""The classifier's data: its three shares, and the batches that each seed draws from them."""

import hashlib
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metacog.config.trees import flatten_tree
from metacog.errors import RecipeError
from metacog.storage.weights import find_source_cell
from metacog.task import Task

from .data import MAX_CLASS_COUNT, Examples, convert_batch, convert_inputs
from .network import cast_inputs
from .readers import open_source
from .sources import FULL_SCAN, Source


class Share(IntEnum):
    TRAIN = 0
    HELD_OUT = 1
    TEST = 2
    NOVEL = 3  # always a separate source: the examples of `novel_classes`


def compute_share_ends(count: int, held_out: float, test_share: float, has_train_share: bool) -> tuple[int, int, int]:
    """Where each `Share` of `count` slots ends."""
    test_start = count - round(test_share * count)
    return (test_start - round(held_out * count) if has_train_share else 0), test_start, count


class SplitTask(Task):
    """A task whose labelled examples are split, for each seed, into disjoint shares: train, held-out and test.

    A subclass sets the attributes below, defines `build_network`, and calls `attach_source`.
    """

    network: nn.Module
    order: Tensor
    """A permutation of the source's slots, of which each share is a slice."""
    batch: int
    noise: float
    held_out: float
    test_share: float
    has_train_share: bool
    has_default_network: bool
    logit_count: int
    novel_classes: list[int]

    def __init__(self, **components: Any) -> None:
        super().__init__(**components)
        self.source: Source | None = None
        self.data_error = ""
        """The reason, if `source` is None."""
        self.separate_sources: dict[Share, Source] = {}
        """Each replaces a share of `source`."""
        self.fractions = (0.0, 0.0)
        """The fractions of `source` that are held out and tested."""
        self.example_inputs: Tensor | None = None
        """Rows like those that the network was built for."""
        self.is_loader_fit = False
        """Whether the data came through `Trainer.fit`, and not through the constructor."""

    def build_network(self, inputs: Tensor, class_count: int) -> None:
        """Build what depends on the data, and set `example_inputs`."""
        raise NotImplementedError

    def finish_construction(self) -> None:
        """`build_network` builds the components, possibly not before `Trainer.fit` supplies the data."""

    # Attaching data

    def open_source(self, data: Any, name: str) -> Source:
        return open_source(data, name, self.has_default_network, self.batch)

    def attach_source(self, source: Source, has_test_loader: bool = False) -> None:
        """Split `source` into the shares that have no separate source, and build the network for it."""
        sources, summary = [source, *self.separate_sources.values()], source.summary
        if len(summary.labels) == source.row_count and len(np.unique(summary.labels)) < 2:
            raise ValueError(f"{source.name}: has only one class. Every label is {summary.labels[0]}.")
        for first, second in combinations(sources, 2):
            expected, shape = (list(item.summary.inputs.shape[1:]) for item in (first, second))
            if shape != expected and not self.is_loader_fit:
                raise ValueError(f"{second.name}: its inputs have the shape {shape}, and {first.name} {expected}.")
            first.check_overlap(second)
        test_share = 0 if has_test_loader or Share.TEST in self.separate_sources else self.test_share
        self.source = source
        self.fractions = (0, 0) if Share.HELD_OUT in self.separate_sources else (self.held_out, test_share)
        if not hasattr(self, "order") or self.order.shape[-1] != source.slot_count:
            self.order = nn.Buffer(torch.randperm(source.slot_count))
        if not source.split_error:  # such data are refused only when they are read, so that stored runs load
            self.check_split()
        inputs = self.apply_transfer_hooks(Examples(summary.inputs, torch.zeros(len(summary.inputs)).long())).inputs
        trained = list(filter(None, (source, self.separate_sources.get(Share.HELD_OUT))))  # a test may have any label
        self.build_network(inputs, max(2, *(int(item.summary.labels.max()) + 1 for item in trained)))
        for item in trained:
            item.logit_count = self.logit_count

    @property
    def share_ends(self) -> tuple[int, int, int]:
        return compute_share_ends(self.order.shape[-1], *self.fractions, self.has_train_share)

    def check_split(self) -> None:
        """Refuse shares that would overlap or be empty."""
        source, (held_out, test_share) = self.get_source(), self.fractions
        if source.split_error and (test_share or (held_out and self.has_train_share)):
            raise ValueError(
                f"{source.name}: cannot be split without a leak, since {source.split_error}, or give the wager and "
                "the test examples of their own: a validation and a test loader, or held_out_data and test_data."
            )
        is_required = self.has_train_share, bool(held_out), bool(test_share)
        if (np.diff([0, *self.share_ends]) < is_required).any():
            raise ValueError(
                f"{source.name}: {source.slot_count} examples cannot be split by held_out={held_out} "
                f"and test_share={test_share}."
            )

    def on_weights_loaded(self, weights: Mapping[str, Any]) -> None:
        """For data of the same length, take the earlier run's split, and refuse shares that reach into its own."""
        if "order" not in weights:
            return
        arguments = self.serialize_arguments()
        model = find_source_cell(str(self.init_from), arguments)[2]["settings"]["model"]
        earlier_data, data = (flatten_tree({"data": tree.get("data") or {}}) for tree in (model, arguments))
        has_other_data = any(earlier_data.get(key, value) != value for key, value in data.items())
        novel_classes = sorted(model.get("novel_classes") or ())
        if novel_classes != sorted(self.novel_classes) and not has_other_data:
            raise RecipeError(
                f"model.init_from: {self.init_from} has novel_classes={novel_classes}. With {self.novel_classes}, the "
                "data would be split again, and examples that it was trained on could be tested. Use its value."
            )
        if weights["order"].shape != self.order.shape:
            return
        self.order.copy_(weights["order"])
        test_share = 0 if model.get("test_data") else model.get("test_share", self.test_share)
        held_out = 0 if model.get("held_out_data") else model.get("held_out", self.held_out)
        has_train_share = any(model.get(key, key == "updates") for key in ("updates", "init_from"))
        ends = compute_share_ends(self.share_ends[2], held_out, test_share, has_train_share)
        if ends[0] > self.share_ends[0] or ends[1] > self.share_ends[1]:
            raise RecipeError(
                f"model.init_from: {self.init_from} has held_out={held_out} and test_share={test_share}. With "
                f"held_out={self.held_out} and test_share={self.test_share}, examples that it was trained on would be "
                "held out or tested. Use its values."
            )

    def hash_data(self) -> str | None:
        """Weights read from a file count too. They are summed, since random ones round otherwise on other CPUs."""
        weights = sum(float(weight.detach().double().abs().sum()) for weight in self.network.parameters())
        digest = hashlib.sha256(f"{weights:.5e}".encode())
        for source in (self.get_source(), *self.separate_sources.values()):
            labels = bytearray()
            for batch in source.iter_scanned(FULL_SCAN):
                digest.update(batch.inputs.contiguous().numpy().data)
                labels += batch.labels.numpy().tobytes()
            is_partial = len(labels) // 8 != source.row_count
            digest.update(labels + (str(source.row_count).encode() if is_partial else b""))
        return digest.hexdigest()[:16]

    def estimate_memory(self) -> int:
        examples = self.get_source().examples
        return super().estimate_memory() + (examples.inputs.nbytes if examples else 0)

    # Reading

    def get_source(self) -> Source:
        if self.source is None:
            raise ValueError(self.data_error)
        return self.source

    def get_slots(self, share: Share) -> tuple[Source, Tensor]:
        """The source of `share`, and its slots there."""
        if source := self.separate_sources.get(share):
            return source, torch.arange(source.slot_count)
        return self.get_source(), self.order[slice(*(0, *self.share_ends)[share : share + 2])]

    def read_batch(self, share: Share, index: int) -> Examples:
        """Training batch `index` of `share`, as the source gives it: on the CPU and without noise."""
        source, slots = self.get_slots(share)
        return source.read_batch(slots, index)

    def iter_share(self, share: Share, row_count: int | None = None) -> Iterator[Examples]:
        """One pass over `share`, or over about `row_count` examples from all of it, since its order may be by class."""
        source, slots = self.get_slots(share)
        if not len(slots):
            raise ValueError("test_share: no example was kept for the test. Give Trainer.test a loader.")
        if row_count and row_count < len(slots) and not source.split_error:
            slots_per_row = max(1, source.slot_count // len(source.list_indices()))  # a sampler may exclude rows
            count = min(len(slots), row_count * slots_per_row)
            slots = slots[torch.arange(count, device=slots.device) * len(slots) // count]
        return source.iter_pass(slots)

    def close_iterators(self) -> None:
        """End the workers of the sources' loaders."""
        for source in filter(None, (self.source, *self.separate_sources.values())):
            source.iterators.clear()

    def apply_transfer_hooks(self, batch: Examples) -> Examples:
        """What Lightning does to a loader's batch: `on_after_batch_transfer` and the like."""
        if not (self.is_loader_fit and self._trainer):
            return batch
        transferred = self._apply_batch_transfer_handler(self._on_before_batch_transfer(list(batch)))
        return convert_batch(transferred, "train_dataloaders", self.has_default_network)

    def prepare_batch(self, batch: Any, is_test: bool = False) -> Examples:
        """Move a source's `Examples`, or a batch from Lightning, to the network, and add fresh noise."""
        if isinstance(batch, Examples):
            inputs, labels = self.apply_transfer_hooks(batch)
            inputs = cast_inputs(self.network, inputs)
        else:
            class_count = MAX_CLASS_COUNT if is_test else self.logit_count
            inputs, labels = convert_batch(batch, "dataloaders", as_floats=False, logit_count=class_count)
            inputs = self.convert_inputs(inputs)
        noisy = inputs + self.noise * torch.randn_like(inputs) if self.noise else inputs
        return Examples(noisy, labels.to(inputs.device))

    def convert_inputs(self, values: Any) -> Tensor:
        """A batch of inputs for the network. Tokens, and a loader's inputs to a user's network, may vary in size."""
        example = self.get_source().summary.inputs if self.example_inputs is None else self.example_inputs
        shape, inputs = example.shape[1:], convert_inputs(values, example.is_floating_point())
        has_fixed_shape = self.has_default_network or (example.is_floating_point() and not self.is_loader_fit)
        if inputs.dim() != example.dim() or (has_fixed_shape and inputs.shape[1:] != shape):
            raise ValueError(f"inputs must be rows of the shape {list(shape)}, not {list(np.shape(values))}.")
        return cast_inputs(self.network, inputs)
