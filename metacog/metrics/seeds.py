"""Statistics across seeds. Each takes one value per seed, and leaves out those that are NaN or masked."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from metacog.metrics._inputs import Values, Vector, explain_unusable_data, to_vector
from metacog.metrics.confidence import compute_superiority
from metacog.metrics.undefined import Undefined


class Interval(NamedTuple):
    """The mean of `n` values, and the bounds of its confidence interval."""

    n: int
    mean: float
    low: float
    high: float


def interval(values: Values, level: float = 0.95) -> Interval:
    """The mean and its Student's t interval.

    Args:
        values: Shape `(seed_count,)`.
        level: The confidence level.

    Example:
        >>> [round(field, 2) for field in interval([1, 2, 3, math.nan])]
        [3, 2.0, -0.48, 4.48]
    """
    check_level(level)
    values = select_defined("values", values)
    n = len(values)
    if reason := explain_unusable_data(values):
        return Interval(n, Undefined(reason), Undefined(reason), Undefined(reason))
    mean = compute_mean(values)
    if n < 2:
        undefined = Undefined("an interval needs at least 2 seeds")
        return Interval(n, mean, undefined, undefined)
    margin = compute_critical_t(n - 1, 1 - level) * math.sqrt(compute_variance(values) / n)
    return Interval(n, mean, mean - margin, mean + margin)


def interquartile_mean(values: Values) -> float:
    """The mean of `values`, of shape `(n,)`, without the lowest `n // 4` and the highest `n // 4`.

    Example:
        >>> interquartile_mean([-50, 1, 2, 1000])
        1.5
    """
    values = select_defined("values", values)
    if reason := explain_unusable_data(values):
        return Undefined(reason)
    return compute_mean(stats.trimboth(values, 0.25))


def probability_of_improvement(values: Values, reference: Values) -> float:
    """The probability that a seed of `values` scores above a seed of `reference`. A tie counts as 0.5.

    Example:
        >>> probability_of_improvement([1, 2], [1, 0])
        0.875
    """
    values, reference = select_defined("values", values), select_defined("reference", reference)
    if reason := explain_unusable_data(values, reference):
        return Undefined(reason)
    return compute_superiority(values, reference)


def select_defined(name: str, values: Values) -> Vector:
    """The elements of the argument `name` that are neither NaN nor masked."""
    values = to_vector(name, values)
    return values[~np.isnan(values)]


# Both subtract the first value, so that equal values have exactly their own mean and a variance of exactly 0.
def compute_mean(values: Vector) -> float:
    return float(values[0] + (values - values[0]).mean())


def compute_variance(values: Vector) -> Any:
    """The sample variance along the last axis."""
    return (values - values[..., :1]).var(axis=-1, ddof=1)


def compute_critical_t(degrees_of_freedom: float, alpha: float) -> float:
    """The two-sided critical value. It equals `stats.t.isf(alpha / 2, ...)`, without that function's overhead."""
    return -float(special.stdtrit(degrees_of_freedom, alpha / 2))


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, got {level!r}")
