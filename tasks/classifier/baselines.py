"""The confidence baselines that are fitted to data: temperature scaling, and two distances among hidden features."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from metacog.components.layers import disable_autocast

from .fitted import (
    UNSEEN_CLASS_DISTANCE,
    FittedModule,
    compute_class_means,
    compute_whitening,
    pool_rows,
    select_distances,
)

MAX_TEMPERATURE = 100
MAHALANOBIS_RIDGE = 0.1  # relative to the mean variance


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The T that minimises the cross-entropy of `logits / T`, which has the shape `(row_count, class_count)`."""
    logits, bound = logits.double(), math.log(MAX_TEMPERATURE)
    if not torch.isfinite(F.cross_entropy(logits, labels)):
        return math.nan
    smoothing = float((logits.argmax(1) == labels).all()) / len(labels)  # without an error, T would tend to 0
    result = minimize_scalar(
        lambda x: float(F.cross_entropy(logits * math.exp(-x), labels, label_smoothing=smoothing)),
        bounds=(-bound, bound),
    )
    return math.exp(result.x)


class Temperature(FittedModule):
    """Maps logits to the largest softmax probability after temperature scaling."""

    value: Tensor

    def estimate_tensors(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"value": torch.tensor(fit_temperature(logits, labels))}

    def forward(self, logits: Tensor) -> Tensor:
        return (logits / self.value).softmax(1).amax(1)


class DistanceBaselines(FittedModule):
    """Compares the distance to the answer's class with that to the nearest other class, among unit-length features.

    `mahalanobis` measures it to class means under one covariance, and `neighbour` to the nearest training examples.
    """

    rows: Tensor
    labels: Tensor
    whitening: Tensor
    means: Tensor
    offsets: Tensor

    def estimate_tensors(self, features: Tensor, labels: Tensor, class_count: int) -> dict[str, Tensor]:
        rows = F.normalize(features)
        means = compute_class_means(rows, labels, class_count)
        covariance = (rows - means[labels]).T @ (rows - means[labels]) / len(rows)
        whitening = compute_whitening(covariance, MAHALANOBIS_RIDGE * covariance.diagonal().mean())
        offsets = UNSEEN_CLASS_DISTANCE * (labels.bincount(minlength=class_count) == 0)
        return {"rows": rows, "labels": labels, "whitening": whitening, "means": means @ whitening, "offsets": offsets}

    def forward(self, features: Tensor, answers: Tensor) -> dict[str, Tensor]:
        """Each baseline's confidence in `answers`, other / (own + other), with the shape `(row_count,)`."""
        with disable_autocast(features.device):
            rows = F.normalize(pool_rows(features, self.rows.shape[1]))
            to_means = torch.cdist(rows @ self.whitening.float(), self.means.float()) + self.offsets
            to_rows = torch.cdist(rows, self.rows.float())
        is_same = self.labels == answers[:, None]
        pairs = {
            "mahalanobis": [distance[0] for distance in select_distances(to_means, answers[None])],
            "neighbour": [to_rows.where(mask, UNSEEN_CLASS_DISTANCE).amin(1) for mask in (is_same, ~is_same)],
        }
        return {name: other / (own + other + 1e-12) for name, (own, other) in pairs.items()}
