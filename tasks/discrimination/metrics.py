"""The metrics of the discrimination task."""

from collections.abc import Mapping

import numpy as np

from metacog.metrics import Undefined, criterion, d_prime, score_trials
from metacog.storage.results import group_by_condition


def compute_effect(values: np.ndarray, levels: np.ndarray) -> float:
    """The mean of `values` at the highest of `levels`, minus that at the lowest."""
    if levels.min() == levels.max():
        return Undefined("its test has only one level")
    return float(values[levels == levels.max()].mean() - values[levels == levels.min()].mean())


def score_discrimination(trials: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The metrics of one network's `Discrimination.test_trials`, and under `ideal/` those of the ideal observer."""
    conditions, scores = group_by_condition(trials), dict[str, float]()
    for observer, evidence_condition in (("", "evidence"), ("ideal", "ideal_evidence")):
        columns, evidence = conditions[observer], conditions[evidence_condition]
        judgement = columns["stimulus"], columns["response"]
        metrics = score_trials(columns) | {"d_prime": d_prime(*judgement), "criterion": criterion(*judgement)}
        if "certainty" in evidence:
            excess = evidence["certainty"] - evidence["correct"]
            metrics["positive_evidence_bias"] = compute_effect(excess, evidence["positive_evidence"])
        if not observer:
            metrics["threshold_effect"] = compute_effect(
                conditions["speed"]["correct"], conditions["speed"]["emphasis"]
            )
        scores |= {f"{observer}/{name}".lstrip("/"): value for name, value in metrics.items()}
    return scores
