"""Detecting copies of an example, which would leak it between the network, the wager and the test."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .data import Examples

TOLERATED_COUNT, TOLERATED_FRACTION = 5, 0.02
CHANCE_FACTOR = 8  # shuffling columns underestimates chance where they are dependent, as one-hot columns are
MAX_KEPT_ROW_COUNT, MAX_KEPT_BYTES = 1024, 2**24


def hash_rows(inputs: Tensor) -> np.ndarray:
    """A 56-bit hash of each row's values, whatever their dtype, that is the same in every process."""
    rows = (row for chunk in inputs.split(256) for row in chunk.float().cpu().numpy())
    return np.array([int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=7).digest()) for row in rows], np.int64)


class Summary:
    """What one pass over `batches` shows, without keeping them in memory.

    Attributes:
        labels: Each example's label.
        keys: Each example's hash, of its input and its label.
        inputs: Up to 64 rows, which give the shape and the dtype.
        chance_rate: The fraction of rows that equal another by chance. It is high if inputs can take few values.
    """

    def __init__(self, batches: Iterable[Examples]) -> None:
        hashes, labels, kept = [], [], list[Tensor]()
        for batch in batches:
            hashes.append(hash_rows(batch.inputs))
            labels.append(batch.labels.numpy().copy())
            if len(kept) < min(MAX_KEPT_ROW_COUNT, MAX_KEPT_BYTES / max(1, batch.inputs[0].nbytes)):
                kept += batch.inputs[:: 1 + batch.row_count // MAX_KEPT_ROW_COUNT].unbind()
        inputs = torch.stack([row for row in kept if row.shape == kept[0].shape])
        self.labels, self.inputs = np.concatenate(labels), inputs[:: -(-len(inputs) // 64)].clone()
        self.keys = np.concatenate(hashes) + self.labels
        permutations = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
        self.chance_rate = np.isin(hash_rows(inputs.gather(0, permutations)), np.concatenate(hashes)).mean()

    def count_copies(self, other: "Summary | None" = None) -> int:
        """How many rows of `other` are also here; by default, how many rows here repeat an earlier one.

        The result is 0 if they are only a few, or as many as chance explains.
        """
        keys = (other or self).keys
        count = int(np.isin(keys, self.keys).sum()) if other else len(keys) - len(np.unique(keys))
        tolerated = min(max(TOLERATED_COUNT, TOLERATED_FRACTION * len(keys)), len(keys) / 2)
        return count if count > tolerated + CHANCE_FACTOR * self.chance_rate * len(keys) else 0
