"""The behavioural signatures of two-choice decisions with confidence, for people and for networks alike.

Each function takes a table of trials with the columns of `read_trials`, and returns a row for each `series`, `level`
and `subject`, with that subject's `x` and `y`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from .rating import ratings
from .seeds import interval

MAX_LEVEL_COUNT, BIN_COUNT = 12, 5
QUANTILES = [0.1, 0.3, 0.5, 0.7, 0.9]
POINT_KEYS = ["series", "level", "subject"]


def average_by_level(
    trials: pd.DataFrame, series: object, level: object, x: object, y: object, statistic: str = "mean"
) -> pd.DataFrame:
    points = pd.DataFrame({"series": series, "level": level, "subject": trials["subject"], "x": x, "y": y})
    return points.groupby(POINT_KEYS).agg({"x": "mean", "y": statistic}).reset_index()


def bin_levels(values: pd.Series) -> pd.Series:
    """`values`, or if many are distinct, the mean of each one's quintile over all subjects."""
    if values.nunique() <= MAX_LEVEL_COUNT:
        return values
    values = values.dropna()
    return values.groupby(ratings(values.to_numpy(), BIN_COUNT)).transform("mean")


def bin_within_subjects(trials: pd.DataFrame, name: str) -> pd.Series:
    """Each trial's quintile of the column `name` among its subject's trials. Ties take that of their mean rank."""
    groups = trials.groupby("subject")[name]
    return BIN_COUNT * (groups.rank() - 0.5) // groups.transform("size")


def label_outcomes(trials: pd.DataFrame) -> pd.Categorical:
    return pd.Categorical.from_codes(1 - trials["correct"].astype(int), ["correct", "error"])


def compute_psychometric_curve(trials: pd.DataFrame) -> pd.DataFrame:
    strength = bin_levels(trials["strength"])
    signed = (strength - min(0, strength.min())) * (2 * trials["stimulus"] - 1) + 0.0
    return average_by_level(trials, "", signed, signed, trials["response"])


def compute_outcome_curves(name: str, statistic: str, trials: pd.DataFrame) -> pd.DataFrame:
    strength = bin_levels(trials["strength"])
    return average_by_level(trials, label_outcomes(trials), strength, strength, trials[name], statistic)


def compute_accuracy_by_confidence(trials: pd.DataFrame) -> pd.DataFrame:
    confidence = trials["confidence"]
    level = confidence if confidence.nunique() <= MAX_LEVEL_COUNT else bin_within_subjects(trials, "confidence")
    return average_by_level(trials, "", level, confidence, trials["correct"])


def compute_reaction_time_quantiles(trials: pd.DataFrame) -> pd.DataFrame:
    quantiles = trials.groupby([label_outcomes(trials), "subject"])["reaction_time"].quantile(np.array(QUANTILES))
    points = quantiles.rename_axis(["series", "subject", "level"]).reset_index(name="y")
    return points.assign(x=points["level"])


def compute_speed_accuracy(trials: pd.DataFrame) -> pd.DataFrame:
    series, level = (
        ("by emphasis", bin_levels(trials["emphasis"]))
        if "emphasis" in trials
        else ("by quintile", bin_within_subjects(trials, "reaction_time"))
    )
    return average_by_level(trials, series, level, trials["reaction_time"], trials["correct"])


def compute_positive_evidence_bias(trials: pd.DataFrame) -> pd.DataFrame:
    level, groups = bin_levels(trials["positive_evidence"]), trials.groupby("subject")["confidence"]
    position = level.rank(method="dense")
    curves = {"accuracy": trials["correct"], "confidence": (groups.rank() - 0.5) / groups.transform("size")}
    return pd.concat(average_by_level(trials, series, level, position, y) for series, y in curves.items())


SIGNATURES: dict[str, tuple[Callable[[pd.DataFrame], pd.DataFrame], list[str]]] = {
    "psychometric": (compute_psychometric_curve, ["strength"]),
    "confidence_by_strength": (partial(compute_outcome_curves, "confidence", "mean"), ["strength", "confidence"]),
    "accuracy_by_confidence": (compute_accuracy_by_confidence, ["confidence"]),
    "chronometric": (partial(compute_outcome_curves, "reaction_time", "median"), ["strength", "reaction_time"]),
    "reaction_time_quantiles": (compute_reaction_time_quantiles, ["reaction_time"]),
    "speed_accuracy_tradeoff": (compute_speed_accuracy, ["reaction_time"]),
    "positive_evidence_bias": (compute_positive_evidence_bias, ["positive_evidence", "confidence"]),
}
"""Each signature's function, and the columns that it needs besides `subject`, `stimulus` and `response`."""

DESIGN_SIGNATURES = {"emphasis": "speed_accuracy_tradeoff", "positive_evidence": "positive_evidence_bias"}
"""The signature that each experimental manipulation is for."""


def compute_signatures(trials: pd.DataFrame) -> pd.DataFrame:
    """Every signature that the columns of `trials` allow. Each point is computed for each subject, then averaged.

    Args:
        trials: A row for each trial, with `subject`, and `stimulus` and `response` as 0 or 1. The optional columns are
            `confidence`, `reaction_time`, `strength`, `emphasis` and `positive_evidence`. A signature leaves out the
            trials in which one that it needs is NaN.

    Returns:
        A row for each `signature`, `series` and `level`, with the mean `x`, the number of subjects `n`, and the
        `mean` of y with its 95% interval from `low` to `high`.

    Example:
        >>> trials = pd.DataFrame({"subject": 1, "stimulus": [0, 1, 1], "response": 1, "confidence": [1, 1, 2]})
        >>> compute_signatures(trials)[["signature", "x", "mean"]]
                        signature    x  mean
        0  accuracy_by_confidence  1.0   0.5
        1  accuracy_by_confidence  2.0   1.0
    """
    optional = {name for _, names in SIGNATURES.values() for name in names} | DESIGN_SIGNATURES.keys()
    trials = trials.filter(["stimulus", "response", *optional]).assign(subject=pd.factorize(trials["subject"])[0])
    trials = trials.astype({"stimulus": float, "response": float}).dropna(axis=1, how="all").reset_index(drop=True)
    trials["correct"] = (trials["stimulus"] == trials["response"]).astype(float)
    rows = []
    for signature, (compute_points, names) in SIGNATURES.items():
        if set(names) <= set(trials) and len(usable := trials.dropna(subset=names)):
            for (series, level), points in compute_points(usable).groupby(["series", "level"]):
                rows.append((signature, series, level, points["x"].mean(), *interval(points["y"].to_numpy())))
    return pd.DataFrame(rows, columns=["signature", "series", "level", "x", "n", "mean", "low", "high"])
