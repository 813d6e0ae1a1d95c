"""Reaction times: the first tick at which the evidence exceeds a threshold."""

import numpy as np
import torch
from torch import Tensor

from ._inputs import Values, Vector, explain_unusable_data, get_mask, require_binary, to_array, to_columns


def reaction_times(evidence: Values, threshold: float) -> Tensor:
    """The tick, counted from 1, at which each trial first exceeds `threshold`, or else the last tick.

    Args:
        evidence: Shape `(tick_count, trial_count)`. A masked entry does not exceed any threshold.
        threshold: The evidence above which a trial responds.

    Example:
        >>> reaction_times([[0.9, 0.1, 0.1], [0.9, 0.6, 0.2], [0.9, 0.9, 0.3]], 0.5)
        tensor([1, 2, 3])
    """
    evidence = evidence if isinstance(evidence, Tensor) else torch.from_numpy(to_array("evidence", evidence))
    if evidence.dim() != 2 or not len(evidence):
        raise ValueError(f"evidence must be [ticks, trials], got shape {tuple(evidence.shape)}")
    return 1 + ((evidence[:-1] > threshold).cumsum(0) == 0).sum(0)


def speed_accuracy(evidence: Values, correct: Values, thresholds: Values) -> tuple[Vector, Vector]:
    """The mean reaction time, and the accuracy at the tick of the response, for each threshold.

    Args:
        evidence: Shape `(tick_count, trial_count)`. A trial with a masked entry is left out.
        correct: The same shape: 1 where a response at that tick would be correct.
        thresholds: Shape `(threshold_count,)`, as is each result.

    Example:
        >>> speed_accuracy([[0.6, 0.1], [0.9, 0.9]], correct=[[0, 0], [1, 1]], thresholds=[0.5, 0.8])
        (array([1.5, 2. ]), array([0.5, 1. ]))
    """
    traces, outcomes = to_array("evidence", evidence), to_array("correct", correct)
    (thresholds,) = to_columns(thresholds=thresholds)
    if traces.shape != outcomes.shape:
        raise ValueError(f"shapes differ: evidence has {traces.shape}, correct has {outcomes.shape}")
    if traces.ndim == 2:
        is_kept = ~(get_mask(evidence) | get_mask(correct)).any(axis=0)
        traces, outcomes = traces[:, is_kept], outcomes[:, is_kept]
    require_binary(correct=outcomes)
    if explain_unusable_data(traces.ravel(), outcomes.ravel(), thresholds):
        return np.full_like(thresholds, np.nan), np.full_like(thresholds, np.nan)
    ticks = np.stack([reaction_times(torch.from_numpy(traces), threshold) for threshold in thresholds])
    return ticks.mean(1), np.take_along_axis(outcomes, ticks - 1, axis=0).mean(1)
