"""From trials to the count vectors that meta-d′ is fitted to."""

import numpy as np
from numpy.typing import NDArray

from ._inputs import Values, Vector, get_mask, require_binary, require_count, require_valid, to_columns


def ratings(confidence: Values, levels: int = 4) -> NDArray:
    """Integer ratings from 1 to `levels`.

    Integers from 1 to `levels` are returned as they are. Any other confidence with at most `levels` distinct values
    gets a rating for each. The rest is binned by quantile, and ties take the quantile of their mean rank.

    Args:
        confidence: Shape `(trial_count,)`, in the response given. If any is not finite, every rating is NaN.
        levels: The number of ratings.

    Example:
        >>> ratings([0.9, 0.1, 0.3, 0.8], levels=2).tolist()
        [2, 1, 1, 2]
        >>> ratings([4, 4, 4, 1, 2]).tolist()
        [4, 4, 4, 1, 2]
    """
    require_count("levels", levels, minimum=2)
    (values,) = to_columns(confidence=confidence)
    rated = _rate_values(values, levels)
    if not (mask := get_mask(confidence).ravel()).any():
        return rated
    aligned = np.ma.array(np.ones(len(mask), rated.dtype), mask=mask)
    aligned[~mask] = rated
    return aligned


def rating_counts(stimuli: Values, responses: Values, ratings: Values, levels: int = 4) -> tuple[NDArray, NDArray]:
    """nR_S1 and nR_S2, the counts for stimulus 0 and for stimulus 1; all NaN if any input is not finite.

    Each has shape `(2 * levels,)`, and runs from the most confident response 0 to the most confident response 1.

    Args:
        stimuli: Shape `(trial_count,)`, 0 or 1.
        responses: The same.
        ratings: Integers from 1 to `levels`.
        levels: The number of ratings.

    Example:
        >>> rating_counts([0, 0, 1], [0, 1, 1], [2, 1, 2], levels=2)
        (array([1, 0, 1, 0]), array([0, 0, 0, 1]))
    """
    require_count("levels", levels, minimum=2)
    stimuli, responses, ratings = to_columns(stimuli=stimuli, responses=responses, ratings=ratings)
    require_binary(stimuli=stimuli, responses=responses)
    require_valid("ratings", ratings, _is_rating(ratings, levels), f"integers from 1 to {levels}")
    if not np.isfinite([stimuli, responses, ratings]).all():
        return np.full(2 * levels, np.nan), np.full(2 * levels, np.nan)
    cells = 2 * levels * stimuli + np.where(responses, levels + ratings - 1, levels - ratings)
    counts = np.bincount(cells.astype(np.int64), minlength=4 * levels)
    return counts[: 2 * levels], counts[2 * levels :]


def _is_rating(values: Vector, levels: int) -> NDArray[np.bool_]:
    return (values >= 1) & (values <= levels) & (values == np.rint(values))


def _rate_values(confidence: Vector, levels: int) -> NDArray:
    if not np.isfinite(confidence).all():
        return np.full(len(confidence), np.nan)
    distinct, indices, counts = np.unique(confidence, return_inverse=True, return_counts=True)
    if len(distinct) <= levels:
        return confidence.astype(np.int64) if _is_rating(distinct, levels).all() else 1 + indices
    return (1 + levels * (2 * counts.cumsum() - counts) // (2 * len(confidence)))[indices]
