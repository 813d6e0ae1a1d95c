"""torchmetrics classes that accumulate trials over batches and ranks, then call the pure functions."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ._inputs import Values, require_count, to_columns
from .confidence import brier_score, calibration_error, restore_bin_edges, type2_auroc
from .detection import criterion, d_prime
from .efficiency import meta_d
from .rating import rating_counts, ratings
from .undefined import Undefined


class _TrialMetric(Metric):
    """`compute` returns a tensor, as Lightning's logging needs; if that is NaN, `reason` says why."""

    is_differentiable = False
    full_state_update = False
    column_count = 2
    reason: str | None = None

    def __init__(self, *, state_suffix: str = "", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A MetricCollection merges states that share a name and agree on the first batch.
        self.state_name = f"trials_{type(self).__name__}{state_suffix}"
        self.add_state(self.state_name, default=[], dist_reduce_fx="cat")

    @property
    def dtype(self) -> torch.dtype:
        """The widest float, whatever the model's precision: rounding confidence would create ties."""
        return torch.float32 if self.device.type == "mps" else torch.float64

    @abstractmethod
    def _score_columns(self, columns: np.ndarray) -> float: ...

    def _append_trials(self, **columns: Values) -> None:
        # Flat and in self.dtype, to match the empty tensor that torchmetrics sends for a rank with no data.
        rows = np.column_stack(to_columns(**columns))
        getattr(self, self.state_name).append(torch.tensor(rows.ravel(), dtype=self.dtype, device=self.device))

    def compute(self) -> torch.Tensor:
        batches = getattr(self, self.state_name)
        flat = dim_zero_cat(batches) if len(batches) else torch.empty(0)
        value = self._score_columns(flat.cpu().numpy().reshape(-1, self.column_count).T)
        self.reason = value.reason if isinstance(value, Undefined) else None
        return torch.tensor(value, dtype=self.dtype, device=self.device)


class DPrime(_TrialMetric):
    """`d_prime` over all updates.

    Example:
        >>> round(float(DPrime()(stimuli=[0, 0, 1, 1], responses=[0, 0, 1, 1])), 3)
        1.349
    """

    higher_is_better = True

    def update(self, stimuli: Values, responses: Values) -> None:
        self._append_trials(stimuli=stimuli, responses=responses)

    def _score_columns(self, columns: np.ndarray) -> float:
        return d_prime(*columns)


class Criterion(_TrialMetric):
    """`criterion` over all updates.

    Example:
        >>> round(float(Criterion()(stimuli=[0, 0, 1, 1], responses=[0, 0, 0, 1])), 3)
        0.337
    """

    def update(self, stimuli: Values, responses: Values) -> None:
        self._append_trials(stimuli=stimuli, responses=responses)

    def _score_columns(self, columns: np.ndarray) -> float:
        return criterion(*columns)


class Type2AUROC(_TrialMetric):
    """`type2_auroc` over all updates.

    Example:
        >>> metric = Type2AUROC()
        >>> metric.update(confidence=[0.1, 0.4], correct=[0, 0])
        >>> metric.update(confidence=[0.35, 0.8], correct=[1, 1])
        >>> float(metric.compute())
        0.75
    """

    higher_is_better = True

    def update(self, confidence: Values, correct: Values) -> None:
        self._append_trials(confidence=confidence, correct=correct)

    def _score_columns(self, columns: np.ndarray) -> float:
        return type2_auroc(*columns)


class CalibrationError(_TrialMetric):
    """`calibration_error` over all updates.

    Args:
        bins: The number of equal-width bins.
        **kwargs: The arguments of `torchmetrics.Metric`.

    Example:
        >>> float(CalibrationError(bins=2)(confidence=[0.25, 0.75], labels=[0, 1]))
        0.25
    """

    higher_is_better = False

    def __init__(self, bins: int = 10, **kwargs: Any) -> None:
        require_count("bins", bins)
        super().__init__(state_suffix=str(bins), **kwargs)
        self.bins = bins

    def update(self, confidence: Values, labels: Values) -> None:
        self._append_trials(confidence=restore_bin_edges(confidence, self.bins), labels=labels)

    def _score_columns(self, columns: np.ndarray) -> float:
        confidence, labels = columns
        return calibration_error(confidence, labels, self.bins)


class BrierScore(_TrialMetric):
    """`brier_score` over all updates.

    Example:
        >>> float(BrierScore()(confidence=[0.5, 1.0], labels=[0, 1]))
        0.125
    """

    higher_is_better = False

    def update(self, confidence: Values, labels: Values) -> None:
        self._append_trials(confidence=confidence, labels=labels)

    def _score_columns(self, columns: np.ndarray) -> float:
        return brier_score(*columns)


class MetaDPrime(_TrialMetric):
    """Meta-d′ over all updates. `compute` converts the confidence of all trials to `ratings`.

    Args:
        levels: The number of ratings.
        **kwargs: The arguments of `torchmetrics.Metric`.

    Example:
        >>> metric = MetaDPrime(levels=2)
        >>> metric.update(stimuli=[0, 0, 1, 1], responses=[0, 0, 1, 1], confidence=[1, 2, 1, 2])
        >>> float(metric.compute()), metric.reason
        (nan, 'every trial was correct')
    """

    higher_is_better = True
    column_count = 3

    def __init__(self, levels: int = 4, **kwargs: Any) -> None:
        require_count("levels", levels, minimum=2)
        super().__init__(**kwargs)
        self.levels = levels

    def update(self, stimuli: Values, responses: Values, confidence: Values) -> None:
        self._append_trials(stimuli=stimuli, responses=responses, confidence=confidence)

    def _score_columns(self, columns: np.ndarray) -> float:
        stimuli, responses, confidence = columns
        return meta_d(*rating_counts(stimuli, responses, ratings(confidence, self.levels), self.levels)).meta_d
