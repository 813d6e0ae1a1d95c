"""The metrics that every task computes in the same way from its trial columns."""

from collections.abc import Mapping

import numpy as np

from .confidence import score_wagers, type2_auroc
from .efficiency import meta_d
from .rating import rating_counts, ratings


def score_trials(trials: Mapping[str, np.ndarray], threshold: float = 0.0) -> dict[str, float]:
    """The metrics of one seed's trials in one condition. Each is computed if the columns that it needs are there.

    - `correct`: the response equals the stimulus or label.
    - `stimulus`, `response`: the judgement; meta-d′ needs both to be boolean.
    - `log_odds`, `deserved`: the wager and its label, which is by default `correct`.
    - `certainty`: confidence in the response given; by default `log_odds`.
    - `small_error`: where there is no right response: the first order's error is below the median.

    Args:
        trials: Columns of shape `(trial_count,)` by name.
        threshold: The log-odds above which a wager is high.

    Example:
        >>> scores = score_trials({"correct": np.array([True, False]), "log_odds": np.array([2.0, -1.0])})
        >>> scores["accuracy"], scores["type2_auroc"]
        (0.5, 1.0)
    """
    correct, log_odds, certainty = trials.get("correct"), trials.get("log_odds"), get_certainty(trials)
    scores = {} if correct is None else {"accuracy": float(correct.mean())}
    if log_odds is not None and (deserved := trials.get("deserved", correct)) is not None:
        scores |= score_wagers(log_odds, deserved, threshold)
    if log_odds is not None and "small_error" in trials:
        scores["error_auroc"] = type2_auroc(log_odds, trials["small_error"])
    if certainty is not None and correct is not None:
        scores["type2_auroc"] = type2_auroc(certainty, correct)
    if certainty is not None and all(
        name in trials and trials[name].dtype == bool for name in ("stimulus", "response")
    ):
        fit = meta_d(*rating_counts(trials["stimulus"], trials["response"], ratings(certainty)))
        scores |= {"meta_d": fit.meta_d, "m_ratio": fit.m_ratio}
    return scores


def get_certainty(trials: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The column that holds the confidence in the response given, if there is one."""
    return trials.get("certainty", trials.get("log_odds"))
