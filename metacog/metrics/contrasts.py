"""t tests of differences between cells, with the seed as the unit of replication."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from metacog.metrics._inputs import Values, explain_unusable_data, require_count, to_array, to_columns, to_vector
from metacog.metrics.seeds import check_level, compute_critical_t, compute_mean, compute_variance, select_defined
from metacog.metrics.undefined import Undefined

ROUNDING_TOLERANCE = 16 * np.finfo(float).eps
MIN_SATTERTHWAITE_SEEDS = 10


class Contrast(NamedTuple):
    """A difference of means and its test.

    `low`, `high` and `p` are Bonferroni-corrected, so `significant` is true exactly when the interval excludes 0.
    `effect_size` is Hedges' g: the difference over the cells' pooled standard deviation. `z` is the papers' statistic,
    Δ / √(Σ s² / n), which is neither paired nor corrected.
    """

    difference: float
    low: float
    high: float
    effect_size: float
    p: float
    z: float
    significant: bool


def contrast(values: Values, reference: Values, comparisons: int = 1, level: float = 0.95) -> Contrast:
    """Welch's test of `mean(values) − mean(reference)`, for groups that share no seeds.

    The degrees of freedom are Satterthwaite's. If the groups' sizes differ and the smaller is below 10, they are
    Hsu's: that size − 1.

    Args:
        values: Shape `(seed_count,)`. NaN and masked elements are left out.
        reference: Shape `(reference_seed_count,)`.
        comparisons: The number of tests that the interval and p are corrected for.
        level: The confidence level.

    Example:
        >>> result = contrast([2, 12, 23], [1, 11, 21])
        >>> round(result.difference, 2), result.significant
        (1.33, False)
    """
    _check_options(comparisons, level)
    groups = select_defined("values", values), select_defined("reference", reference)
    if reason := explain_unusable_data(*groups):
        return _create_untested(Undefined(reason), reason)
    difference = compute_mean(groups[0]) - compute_mean(groups[1])
    counts = np.array([len(group) for group in groups])
    if counts.min() < 2:
        return _create_untested(difference, "a comparison needs at least 2 seeds in each group")
    variances = np.array([compute_variance(group) for group in groups])
    if not variances.any():
        return _create_untested(difference, "neither group varies across seeds")
    terms = variances / counts
    error = math.sqrt(terms.sum())
    satterthwaite = 1 / ((terms / terms.sum()) ** 2 / (counts - 1)).sum()
    degrees_of_freedom = counts.min() - 1 if needs_hsu_correction(counts.tolist()) else satterthwaite
    effect_size = _compute_hedges_g(difference, variances, counts)
    return _run_t_test(difference, error, degrees_of_freedom, effect_size, difference / error, comparisons, level)


def needs_hsu_correction(seed_counts: Sequence[int]) -> bool:
    """Whether `contrast` uses Hsu's degrees of freedom, which keep the level at any variances (Mickey and Brown, 1966).

    Satterthwaite's estimate does not, since it is largest when a small group's variance is underestimated.
    """
    return min(seed_counts) < min(max(seed_counts), MIN_SATTERTHWAITE_SEEDS)


def compute_paired_contrast(values: Values, reference: Values, comparisons: int = 1, level: float = 0.95) -> Contrast:
    """The paired t test of `mean(values − reference)`, over the seeds that are defined in both.

    Args:
        values: Shape `(seed_count,)`.
        reference: The same seeds, in the same order.
        comparisons: The number of tests that the interval and p are corrected for.
        level: The confidence level.

    Example:
        >>> result = compute_paired_contrast([5, 15, 26], [1, 11, 21])
        >>> round(result.difference, 2), result.significant
        (4.33, True)
    """
    pair = to_columns(values=values, reference=reference)
    return compute_linear_contrast(pair, [1, -1], comparisons, level)


def compute_linear_contrast(values: Values, weights: Values, comparisons: int = 1, level: float = 0.95) -> Contrast:
    """The t test of each seed's `weights @ values`: a repeated-measures contrast that does not assume sphericity.

    Args:
        values: Shape `(cell_count, seed_count)`. A seed that is NaN or masked in a weighted cell is left out.
        weights: Shape `(cell_count,)`. For a 2 × 2 sweep, `[-0.5, -0.5, 0.5, 0.5]` gives the first key's main effect
            and `[1, -1, -1, 1]` the interaction.
        comparisons: The number of tests that the interval and p are corrected for.
        level: The confidence level.

    Example:
        >>> compute_linear_contrast([[0, 1], [1, 2], [0, 2], [4, 7]], [1, -1, -1, 1]).difference
        3.5
    """
    _check_options(comparisons, level)
    table, weights = to_array("values", values), to_vector("weights", weights)
    if table.ndim != 2 or len(table) != len(weights):
        raise ValueError(f"values must have shape ({len(weights)}, seed_count) to match weights, got {table.shape}")
    if not (weights.any() and np.isfinite(weights).all()):
        raise ValueError(f"weights must be finite and not all 0, got {weights}")
    table, weights = table[weights != 0], weights[weights != 0]
    table = table[:, ~np.isnan(table).any(0)]
    if reason := explain_unusable_data(table.ravel()):
        return _create_untested(Undefined(reason), reason)
    scores, seed_count = weights @ table, table.shape[1]
    rounding_error = ROUNDING_TOLERANCE * (abs(weights) @ abs(table)).max()
    difference = compute_mean(scores) if abs(scores.mean()) > rounding_error else 0.0
    if seed_count < 2:
        return _create_untested(difference, "a paired comparison needs at least 2 seeds")
    if np.ptp(scores) <= rounding_error:
        return _create_untested(difference, "the difference is the same for every seed")
    variances = compute_variance(table)
    error = math.sqrt(compute_variance(scores) / seed_count)
    effect_size = _compute_hedges_g(difference, variances, np.full(len(table), seed_count))
    z = difference / math.sqrt(weights**2 @ variances / seed_count)
    return _run_t_test(difference, error, seed_count - 1, effect_size, z, comparisons, level)


def _compute_hedges_g(difference: float, variances: np.ndarray, counts: np.ndarray) -> float:
    pooled_deviation = math.sqrt(np.average(variances, weights=counts - 1))
    return float(difference / pooled_deviation * (1 - 3 / (4 * (counts - 1).sum() - 1)))


def _run_t_test(
    difference: float,
    error: float,
    degrees_of_freedom: float,
    effect_size: float,
    z: float,
    comparisons: int,
    level: float,
) -> Contrast:
    margin = compute_critical_t(degrees_of_freedom, (1 - level) / comparisons) * error
    p = min(1.0, float(2 * special.stdtr(degrees_of_freedom, -abs(difference) / error) * comparisons))
    return Contrast(difference, difference - margin, difference + margin, effect_size, p, z, bool(p < 1 - level))


def _create_untested(difference: float, reason: str) -> Contrast:
    undefined = Undefined(reason)
    return Contrast(difference, undefined, undefined, undefined, undefined, undefined, significant=False)


def _check_options(comparisons: int, level: float) -> None:
    check_level(level)
    require_count("comparisons", comparisons)
