from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metacog.components import Cascade, Linear
from metacog.components.layers import disable_autocast
from metacog.step import FirstOrderOutput, settle_laterally

MAX_CHUNK_SIZE = 320  # trials
MAX_STATIC_LENGTH = 32


def uses_static_shapes(sequence_length: int, device: torch.device) -> bool:
    """On a GPU, short sequences are padded to their full length and read at once, so that a CUDA graph applies."""
    return device.type != "cpu" and sequence_length <= MAX_STATIC_LENGTH


class ReaderOutput(NamedTuple):
    """The LSTM's state after the percept and after the last memory, and the logits of "no" and "match"."""

    percept_state: Tensor
    final_state: Tensor
    logits: Tensor

    def to_first_order(self, **fields: Any) -> FirstOrderOutput:
        """The wager compares the two states."""
        return FirstOrderOutput(self.final_state, self.percept_state, self.final_state, **fields)


class Reader(nn.Module):
    """Working memory: an LSTM that starts each trial at zero, and reads the percept and then the retrieved memories.

    A cascade settles the readout under learned lateral connections.
    """

    def __init__(self, input_size: int, hidden: int, cascade: Cascade | None) -> None:
        super().__init__()
        self.lstm, self.decision, self.cascade = nn.LSTM(input_size, hidden), Linear(hidden, 2), cascade
        self.lateral = None if cascade is None else nn.Parameter(torch.zeros(hidden, hidden))

    def forward(self, sequences: Tensor, memory_counts: Tensor) -> ReaderOutput:
        """`sequences` is `(1 + max_memory_count, trial_count, input_size)`, padded beyond `memory_counts`."""
        percept_state, state = self.read_sequences(sequences, memory_counts)
        settled = settle_laterally(self.cascade, self.lateral, state)
        return ReaderOutput(percept_state, settled, self.decision(settled))

    def read_sequences(self, sequences: Tensor, memory_counts: Tensor) -> tuple[Tensor, ...]:
        if len(memory_counts) > MAX_CHUNK_SIZE and not uses_static_shapes(len(sequences), sequences.device):
            order = memory_counts.argsort(stable=True)  # similar counts are read together, with little padding
            chunks = [
                self.read_sequences(sequences[: 1 + int(memory_counts[rows[-1]]), rows], memory_counts[rows])
                for rows in order.split(MAX_CHUNK_SIZE)
            ]
            inverse_order = order.argsort()
            return tuple(torch.cat(parts)[inverse_order] for parts in zip(*chunks, strict=True))
        with disable_autocast(sequences.device):  # the cell state needs float32
            states, _ = self.lstm(sequences)  # reading the padding too is faster than packing
        return states[0], states.gather(0, memory_counts[None, :, None].expand_as(states[:1]))[0]
