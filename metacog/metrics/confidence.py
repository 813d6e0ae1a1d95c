"""How well confidence ranks and predicts binary outcomes."""

import math

import numpy as np
import torch

from ._inputs import Values, Vector, explain_unusable_data, require_binary, require_count, require_valid, to_columns
from .undefined import Undefined

EDGE_TOLERANCE = 2.0**-23  # float32's epsilon: in float32, 0.7 is 0.699999988
WAGER_METRICS = "wager_accuracy", "wager_baseline", "high_wager_rate", "wager_auroc"


def auroc(confidence: Values, labels: Values) -> float:
    """The probability that a trial labelled 1 has more confidence than one labelled 0. Ties count a half.

    Args:
        confidence: Shape `(trial_count,)`, on any scale.
        labels: Shape `(trial_count,)`, 0 or 1.

    Example:
        >>> auroc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        0.75
    """
    confidence, labels = _check_trials(confidence, labels=labels)
    return _compute_auroc(confidence, labels, "every label was 0", "every label was 1")


def type2_auroc(confidence: Values, correct: Values) -> float:
    """The probability that a correct trial has more confidence than an error. Ties count a half.

    Args:
        confidence: Shape `(trial_count,)`, in the response given, on any scale.
        correct: Shape `(trial_count,)`, 0 or 1.

    Example:
        >>> type2_auroc([0.2, 0.9], [0, 1]), type2_auroc([0.2, 0.9], [1, 1])
        (1.0, Undefined('every trial was correct'))
    """
    confidence, correct = _check_trials(confidence, correct=correct)
    return _compute_auroc(confidence, correct, "every trial was wrong", "every trial was correct")


def calibration_error(confidence: Values, labels: Values, bins: int = 10) -> float:
    """The gap between mean confidence and mean label in equal-width bins, averaged over trials.

    A bin includes its lower edge, in any float type, and the last one also includes 1.

    Args:
        confidence: Shape `(trial_count,)`: the probability of label 1.
        labels: Shape `(trial_count,)`, 0 or 1.
        bins: The number of bins.

    Example:
        >>> round(calibration_error([0.95, 1.0], [1, 0]), 3)
        0.475
    """
    require_count("bins", bins)
    confidence, labels = _check_forecasts(restore_bin_edges(confidence, bins), labels)
    if reason := explain_unusable_data(confidence, labels):
        return Undefined(reason)
    indices = np.minimum((confidence + EDGE_TOLERANCE) * bins, bins - 1).astype(np.int64)
    return float(np.abs(np.bincount(indices, confidence - labels)).sum() / len(labels))


def brier_score(confidence: Values, labels: Values) -> float:
    """The mean squared difference between confidence and label.

    Args:
        confidence: Shape `(trial_count,)`: the probability of label 1.
        labels: Shape `(trial_count,)`, 0 or 1.

    Example:
        >>> brier_score([0.5, 1.0], [0, 1])
        0.125
    """
    confidence, labels = _check_forecasts(confidence, labels)
    if reason := explain_unusable_data(confidence, labels):
        return Undefined(reason)
    return float(np.mean((confidence - labels) ** 2))


def accuracy_by_coverage(confidence: Values, correct: Values, coverages: Values) -> Vector:
    """The accuracy on the most confident trials, for each of `coverages`. Tied trials count equally.

    Args:
        confidence: Shape `(trial_count,)`, on any scale.
        correct: Shape `(trial_count,)`, 0 or 1.
        coverages: The fractions of the trials that are answered, each above 0 and at most 1.

    Example:
        >>> accuracy_by_coverage([0.9, 0.8, 0.3, 0.1], [1, 1, 0, 1], [0.5, 1]).tolist()
        [1.0, 0.75]
    """
    (confidence, correct), (fractions,) = _check_trials(confidence, correct=correct), to_columns(coverages=coverages)
    require_valid("coverages", fractions, (fractions > 0) & (fractions <= 1), "above 0 and at most 1")
    if explain_unusable_data(confidence, correct):
        return np.full_like(fractions, np.nan)
    _, ranks = np.unique(-confidence, return_inverse=True)
    trial_counts, correct_counts = (np.append(0, np.bincount(ranks, weights).cumsum()) for weights in (None, correct))
    return np.interp(fractions * len(correct), trial_counts, correct_counts) / (fractions * len(correct))


def selective_accuracy(confidence: Values, correct: Values) -> float:
    """The mean of `accuracy_by_coverage` over every number of trials answered: 1 − the area under risk and coverage.

    Args:
        confidence: Shape `(trial_count,)`, on any scale.
        correct: Shape `(trial_count,)`, 0 or 1.

    Example:
        >>> selective_accuracy([0.9, 0.1], [1, 0])
        0.75
    """
    confidence, correct = _check_trials(confidence, correct=correct)
    if reason := explain_unusable_data(confidence, correct):
        return Undefined(reason)
    return float(accuracy_by_coverage(confidence, correct, np.arange(1, len(correct) + 1) / len(correct)).mean())


def wager_metrics(confidence: Values, deserved: Values, correct: Values, threshold: float = 0.5) -> dict[str, float]:
    """`wager_accuracy`, `wager_baseline`, `high_wager_rate`, `wager_auroc` and `type2_auroc`.

    Args:
        confidence: Shape `(trial_count,)`: the wager, on any scale.
        deserved: Shape `(trial_count,)`: 1 where a high wager is the right one.
        correct: Shape `(trial_count,)`: 1 where the response equals the stimulus or label.
        threshold: The confidence above which a wager is high.

    Example:
        >>> scores = wager_metrics([0.9, 0.6, 0.7, 0.1], deserved=[1, 1, 0, 0], correct=[1, 1, 1, 0])
        >>> scores["wager_accuracy"], scores["wager_baseline"], scores["type2_auroc"]
        (0.75, 0.5, 1.0)
    """
    confidence, deserved, correct = _check_trials(confidence, deserved=deserved, correct=correct)
    scores = score_wagers(confidence, deserved, threshold) | {"type2_auroc": type2_auroc(confidence, correct)}
    reason = explain_unusable_data(confidence, deserved, correct)
    return dict.fromkeys(scores, Undefined(reason)) if reason else scores


def score_wagers(confidence: Values, deserved: Values, threshold: float) -> dict[str, float]:
    """Those of `wager_metrics` that do not depend on `correct`."""
    if math.isnan(threshold):
        raise ValueError("threshold must be a number, got nan")
    confidence, deserved = _check_trials(confidence, deserved=deserved)
    if reason := explain_unusable_data(confidence, deserved):
        return dict.fromkeys(WAGER_METRICS, Undefined(reason))
    is_high, trial_count, deserved_count = confidence > threshold, len(deserved), float(deserved.sum())
    values = (
        float(np.mean(is_high == deserved)),
        max(deserved_count, trial_count - deserved_count) / trial_count,
        float(is_high.mean()),
        _compute_auroc(confidence, deserved, "no trial deserved a high wager", "every trial deserved a high wager"),
    )
    return dict(zip(WAGER_METRICS, values, strict=True))


def compute_superiority(values: Vector, others: Vector) -> float:
    """P(value > other) + P(value = other) / 2 over all pairs."""
    # SciPy's and torchmetrics' versions are each slower than a whole call of `wager_metrics`.
    others = np.sort(others)
    doubled_wins = others.searchsorted(values, "left") + others.searchsorted(values, "right")
    return int(doubled_wins.sum()) / (2 * len(values) * len(others))


def restore_bin_edges(confidence: Values, bins: int) -> Values:
    """Replace each half-precision confidence that is a rounded bin edge by that edge, in float64."""
    if isinstance(confidence, torch.Tensor) and confidence.dtype in (torch.float16, torch.bfloat16):
        confidence = confidence.detach().cpu()
        edges = (confidence.double() * bins).round() / bins
        return edges.where(edges.to(confidence.dtype) == confidence, confidence.double())
    if type(confidence) is np.ndarray and confidence.dtype == np.float16:
        return restore_bin_edges(torch.from_numpy(confidence.copy()), bins)
    return confidence


def _check_trials(confidence: Values, **outcomes: Values) -> tuple[Vector, ...]:
    confidence, *columns = to_columns(confidence=confidence, **outcomes)
    require_binary(**dict(zip(outcomes, columns, strict=True)))
    return confidence, *columns


def _check_forecasts(confidence: Values, labels: Values) -> tuple[Vector, Vector]:
    confidence, labels = _check_trials(confidence, labels=labels)
    require_valid("confidence", confidence, (confidence >= 0) & (confidence <= 1), "between 0 and 1")
    return confidence, labels


def _compute_auroc(confidence: Vector, labels: Vector, reason_if_all_zero: str, reason_if_all_one: str) -> float:
    if reason := explain_unusable_data(confidence, labels):
        return Undefined(reason)
    if labels.min() == labels.max():
        return Undefined(reason_if_all_one if labels[0] else reason_if_all_zero)
    return compute_superiority(confidence[labels == 1], confidence[labels == 0])
