"""Statistics that are estimated from a trained network's examples, and not by gradient descent."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog import randomness

MAX_IMAGE_SIDE, MAX_ROW_SIZE = 32, 3072
MAX_MAGNITUDE = 1e12  # a sum of squares stays finite in float32
UNSEEN_CLASS_DISTANCE = 1e4


class FittedModule(nn.Module):
    """A module without buffers until it is fitted or loaded, since their shapes depend on the data."""

    @property
    def is_fitted(self) -> bool:
        return bool(self._buffers)

    def estimate_tensors(self, *columns: Any, **options: Any) -> dict[str, Tensor]:
        """One seed's buffers by name, from its `columns` on the CPU."""
        raise NotImplementedError

    def fit_seeds(self, *columns: Tensor, **options: Any) -> None:
        """Each of `columns` has the shape `(seed_count, row_count, ...)`. A cohort's buffers are stacked."""
        seeds = []
        for seed_columns in zip(*columns, strict=True):
            with randomness.use_seed(0), torch.autocast("cpu", enabled=False):
                seeds.append(self.estimate_tensors(*(column.cpu() for column in seed_columns), **options))
        stacked = {name: torch.stack([seed[name] for seed in seeds]).squeeze(0) for name in seeds[0]}
        self.set_tensors({name: tensor.to(columns[0].device) for name, tensor in stacked.items()})

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self._buffers = dict(tensors)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        names = [name for name in state_dict if name.startswith(prefix)]
        self.set_tensors({name.removeprefix(prefix): torch.empty_like(state_dict[name]) for name in names})
        super()._load_from_state_dict(state_dict, prefix, *args)


def pool_rows(values: Tensor, size: int | None = None) -> Tensor:
    """Finite float32 rows of shape `(row_count, size)`. Large images and rows of another length are average-pooled."""
    values = values.float()
    if values.dim() == 4 and max(values.shape[2:]) > MAX_IMAGE_SIDE:
        height, width = (min(side, MAX_IMAGE_SIDE) for side in values.shape[2:])
        values = F.adaptive_avg_pool2d(values, (height, width))
    rows = values.flatten(1)
    if (size := size or min(rows.shape[1], MAX_ROW_SIZE)) != rows.shape[1]:
        rows = F.adaptive_avg_pool1d(rows, size)
    return rows.nan_to_num().clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def compute_class_means(rows: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """The mean of `rows` for each class, with the shape `(class_count, ...)`; zero for a class without rows."""
    means = rows.new_zeros(class_count, *rows.shape[1:]).index_add_(0, labels, rows)
    return means / labels.bincount(minlength=class_count).clamp(min=1).view(-1, *[1] * (rows.dim() - 1))


def compute_whitening(covariance: Tensor, ridge: Tensor) -> Tensor:
    """W such that ‖x W‖² = x (covariance + ridge · I)⁻¹ xᵀ, for a matrix or a batch of them."""
    identity = torch.eye(covariance.shape[-1], dtype=torch.float64)
    factor = torch.linalg.cholesky(covariance.double() + (ridge + 1e-9) * identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).mT.float()


def select_distances(distances: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """The distance to the answer's class, and to the nearest other, each shaped like `answers`.

    `distances` has the shape `(row_count, class_count)`, and `answers` has `(tick_count, row_count)`.
    """
    nearest, classes = distances.topk(2, largest=False)
    return distances.T.gather(0, answers), torch.where(answers == classes[:, 0], nearest[:, 1], nearest[:, 0])
