"""What the wager sees besides the network's outputs. Columns are scaled to a few units, and rise with reliability."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.components import EpisodicStore
from metacog.components.layers import disable_autocast
from metacog.evidence import retrieve_neighbours, to_keys
from metacog.step import StoreFactory

from .fitted import (
    UNSEEN_CLASS_DISTANCE,
    FittedModule,
    compute_class_means,
    compute_whitening,
    pool_rows,
    select_distances,
)
from .per_seed import call_per_seed

EvidenceKind = Literal["features", "reconstruction", "disagreement"]
Measurements = dict[str, Tensor]
"""What is computed once for each input, whatever the answer. Each tensor has a row for each input."""

DEFAULT_CAPACITY = 50_000
MAX_COMPONENT_COUNT, MAX_WHITENING_SIZE = 48, 2**22
MIN_NORMALISED_SIZE = 32  # a shorter row would lose too much with its mean and its length
POOLED_SHARE = 0.1  # of each class's covariance
DISTANCE_FLOOR, NEIGHBOUR_SHARPNESS = 0.01, 4


class ClassModel(FittedModule):
    """A Gaussian for each class, over the principal components of the inputs or of the hidden features.

    A distance is the error of reconstructing a row by that class's linear autoencoder, plus its code's squared length.

    Args:
        ridge: Is added to every covariance, relative to the mean variance within classes.
        key_size: How many components enter the store's keys.
        key_weight: Their scale there. It is multiplied by the model's squared accuracy on the training examples.
    """

    mean: Tensor
    scale: Tensor
    basis: Tensor
    whitening: Tensor
    offsets: Tensor
    accuracy: Tensor

    def __init__(self, ridge: float, key_size: int, key_weight: float) -> None:
        super().__init__()
        self.ridge, self.key_size, self.key_weight = ridge, key_size, key_weight

    def estimate_tensors(self, rows: Tensor, labels: Tensor, class_count: int) -> dict[str, Tensor]:
        mean = (rows := normalise_rows(rows)).mean(0)
        scale = (rows - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
        rows = (rows - mean) / scale
        size = min(MAX_COMPONENT_COUNT, math.isqrt(MAX_WHITENING_SIZE // class_count), *rows.shape)
        codes = rows @ (basis := torch.svd_lowrank(rows, size, niter=3)[2])
        errors = codes - (means := compute_class_means(codes, labels, class_count))[labels]
        pooled = errors.T @ errors / len(errors)
        covariances = compute_class_means(errors[:, :, None] * errors[:, None], labels, class_count)
        whitening = compute_whitening(covariances.lerp(pooled, POOLED_SHARE), self.ridge * pooled.diagonal().mean())
        is_unseen = labels.bincount(minlength=class_count)[:, None] == 0
        offsets = (math.sqrt(UNSEEN_CLASS_DISTANCE) * is_unseen.float() - (means[:, None] @ whitening)[:, 0]).flatten()
        whitening = whitening.transpose(0, 1).flatten(1)  # all classes in one product
        answers = torch.cat([compute_distances(chunk, whitening, offsets).argmin(1) for chunk in codes.split(256)])
        tensors = {"mean": mean, "scale": scale, "basis": basis, "whitening": whitening, "offsets": offsets}
        return tensors | {"accuracy": (answers == labels).float().mean()}

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's key, its distance to each class, and its squared length outside the principal components."""
        rows = (normalise_rows(pool_rows(values, len(self.mean))) - self.mean.float()) / self.scale
        codes = rows @ self.basis.float()
        keys = F.pad(codes, (0, self.key_size - codes.shape[1])) * (self.key_weight * self.accuracy.square())
        residuals = (torch.linalg.vecdot(rows, rows) - torch.linalg.vecdot(codes, codes)).clamp(min=0)
        return keys, compute_distances(codes, self.whitening.float(), self.offsets.float()), residuals


def normalise_rows(rows: Tensor) -> Tensor:
    """Remove each row's mean and length, such as an image's brightness and contrast."""
    return F.layer_norm(rows, rows.shape[1:], eps=1e-12) if rows.shape[1] >= MIN_NORMALISED_SIZE else rows


def compute_distances(codes: Tensor, whitening: Tensor, offsets: Tensor) -> Tensor:
    """Shape `(row_count, class_count)`: the squared Mahalanobis distance for each component."""
    return torch.addmm(offsets, codes, whitening).unflatten(1, (-1, codes.shape[1])).square().mean(2)


class ExampleMemory(FittedModule):
    """The training examples' keys and labels. They are buffers, which a cohort can stack; each seed's `EpisodicStore`
    is filled from them at its first search.
    """

    keys: Tensor
    labels: Tensor

    def __init__(self, create_store: StoreFactory, key_size: int) -> None:
        super().__init__()
        self.create_store, self.stores = create_store, dict[int, EpisodicStore]()
        self.capacity = create_store(key_size).capacity or DEFAULT_CAPACITY

    def estimate_tensors(self, keys: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"keys": keys, "labels": labels}

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        super().set_tensors(tensors)
        self.stores = {}

    def search_store(self, seed_index: int, queries: Tensor, keys: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if (store := self.stores.get(seed_index)) is None:
            store = self.stores[seed_index] = self.create_store(keys.shape[1])
            store.add(to_keys(store, keys), outcome=labels)
        return retrieve_neighbours(store, queries)

    def forward(self, queries: Tensor) -> Sequence[Tensor]:
        """As `retrieve_neighbours`."""
        return call_per_seed(self.search_store, queries, self.keys, self.labels)


class Evidence(nn.Module):
    """Computes the evidence of the given `kinds`, and with `create_store` that of the nearest training examples.

    Attributes:
        needs_examples: Whether any of it is fitted to training examples.
        size: The number of columns.
    """

    def __init__(self, kinds: Collection[EvidenceKind], create_store: StoreFactory | None) -> None:
        super().__init__()
        self.kinds, self.views = set(kinds), [kind for kind in ("reconstruction", "features") if kind in kinds]
        self.input_model = ClassModel(ridge=0.5, key_size=32, key_weight=1.0)
        self.feature_model = ClassModel(ridge=0.2, key_size=16, key_weight=0.5)
        key_size = self.input_model.key_size + self.feature_model.key_size
        self.memory = ExampleMemory(create_store, key_size) if create_store else None
        self.needs_examples = bool(self.views or create_store)
        size = 3 * (len(self.views) + bool(create_store)) + ("disagreement" in kinds)
        self.size = size and 1 + size

    def compute_keys(self, inputs: Tensor, features: Tensor) -> Tensor:
        with disable_autocast(features.device):
            return torch.cat([self.input_model(inputs)[0], self.feature_model(features)[0]], dim=1)

    def measure_inputs(self, inputs: Tensor, features: Tensor) -> Measurements:
        """Empty until the evidence is fitted."""
        if not self.input_model.is_fitted:
            return {}
        measurements, keys = Measurements(), []
        with disable_autocast(features.device):
            for view, outputs in (
                ("reconstruction", self.input_model(inputs)),
                ("features", self.feature_model(features)),
            ):
                keys.append(outputs[0])
                measurements |= {view: outputs[1], f"{view}_residual": outputs[2]}
        if self.memory is not None:
            distances, labels, mask = self.memory(torch.cat(keys, dim=1))
            nearest = distances[:, :1].clamp(min=1e-6)
            weights = (-NEIGHBOUR_SHARPNESS * distances / nearest).where(mask, -1e9).softmax(1)
            measurements |= {"nearest": nearest[:, 0], "labels": labels.where(mask, -1), "weights": weights}
        return measurements

    def forward(self, shares: Tensor, answers: Tensor, disagreement: Tensor, measurements: Measurements) -> Tensor:
        """Shape `(tick_count, row_count, size)`. `shares` are the strongest classes' shares, in descending order."""
        if not self.size or (self.needs_examples and not measurements):
            return shares.new_zeros(*answers.shape, self.size)
        columns = [((shares[..., 0] + 1e-6) / (shares[..., 1:].sum(-1) + 1e-6)).log() / 5]
        for view in self.views:
            own, other = select_distances((measurements[view] + DISTANCE_FLOOR).log(), answers)
            columns += [-own, 2 * (other - own), -(measurements[f"{view}_residual"] + DISTANCE_FLOOR).log() / 2 - 1]
        if self.memory is not None:
            votes = torch.where(measurements["labels"] == answers[..., None], 1.0, -1.0)
            proximity = -(measurements["nearest"] + DISTANCE_FLOOR).log() - 1
            columns += [proximity, votes.mean(-1), (votes * measurements["weights"]).sum(-1)]
        if "disagreement" in self.kinds:
            columns.append(-(disagreement + 1e-3).log() / 2 - 2)
        return torch.stack([column.to(shares) for column in torch.broadcast_tensors(*columns)], dim=-1)


def measure_change(previous: Tensor, activations: Tensor) -> Tensor:
    """How much activation one tick moved between classes: the L1 distance to `previous`, scaled to the same total."""
    growth = activations.sum(-1, keepdim=True) / previous.sum(-1, keepdim=True).clamp(min=1e-6)
    return (activations - growth * previous).abs().sum(-1)
