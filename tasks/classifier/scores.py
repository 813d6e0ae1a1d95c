"""The classifier's metrics in each test condition, beside those of the baselines."""

from collections.abc import Callable, Mapping, Sequence
from operator import sub
from statistics import fmean

import numpy as np
from scipy.special import expit

from metacog.metrics import Undefined, calibration_error, score_trials, selective_accuracy, speed_accuracy, type2_auroc
from metacog.storage.results import group_by_condition

NOVEL, SHIFTED = "novel", "shifted"
RESERVED_CONDITIONS = NOVEL, SHIFTED, "main", "stopping", "ticks"
BASELINE_METRICS: dict[str, tuple[Callable[..., float], ...]] = {
    "softmax": (type2_auroc, calibration_error, selective_accuracy),
    "temperature": (type2_auroc, calibration_error),
    "mc_dropout": (type2_auroc, calibration_error),
    "mahalanobis": (type2_auroc,),
    "neighbour": (type2_auroc,),
}
WAGER_METRICS = (
    *("wager_accuracy", "wager_baseline", "high_wager_rate", "wager_auroc", "type2_auroc"),
    *("calibration_error", "selective_accuracy"),
)
STOPPING_METRICS = tuple(
    f"stopping/{name}" for name in ("reaction_time", "ticks_saved", "accuracy", "deadline_accuracy")
)

Trials = Mapping[str, np.ndarray]


def get_baseline(trials: Trials, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A baseline's confidence, and whether the answer that it judges is correct."""
    return trials[name], trials.get(f"{name}_correct", trials["softmax_correct"])


def combine_scores(function: Callable[..., float], *values: float) -> float:
    """`function(*values)`, or the first of `values` that is undefined, which keeps its reason."""
    return next(filter(np.isnan, values), function(*values))


def split_by_tick(trials: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """One seed's column `ticks/<name>`, with the shape `(tick_count, trial_count)`."""
    return trials[f"ticks/{name}"].reshape(len(trials["correct"]), -1).T


def score_conditions(
    trials: Trials, conditions: Sequence[str], stop_at: float, untrained: Undefined | None
) -> dict[str, float]:
    """The main condition, each of `conditions`, and their mean as `shifted`. `untrained` replaces wager metrics."""
    scores = score_condition(trials, untrained)
    if "ticks/log_odds" in trials:
        scores |= score_stopping(trials, stop_at)
    elif untrained is not None and "ticks/correct" in trials:
        scores |= dict.fromkeys(STOPPING_METRICS, untrained)
    groups = group_by_condition(trials)
    tables = {key: score_condition(groups[key], untrained) for key in conditions if key in groups}
    if shifted := list(tables.values()):
        means = {name: combine_scores(lambda *row: fmean(row), *(row[name] for row in shifted)) for name in shifted[0]}
        tables = {SHIFTED: means} | tables
    return scores | {f"{key}/{name}": value for key, table in tables.items() for name, value in table.items()}


def score_condition(trials: Trials, untrained: Undefined | None) -> dict[str, float]:
    """A gain is the wager's advantage over a baseline on the same trials, so its interval is paired by seed."""
    scores = {"accuracy": float(trials["correct"].mean()), "softmax_accuracy": float(trials["softmax_correct"].mean())}
    baselines = [name for name in BASELINE_METRICS if name in trials]
    for name in baselines:
        scores |= {f"{name}_{item.__name__}": item(*get_baseline(trials, name)) for item in BASELINE_METRICS[name]}
    if "log_odds" in trials:
        judgement = expit(trials["log_odds"].astype(float)), trials["correct"]
        scores |= score_trials(trials)
        scores |= {metric.__name__: metric(*judgement) for metric in (calibration_error, selective_accuracy)}
    elif untrained is not None:
        scores |= dict.fromkeys(WAGER_METRICS, untrained)
    else:
        return scores
    for name in baselines:
        key = "auroc_gain" if name == "softmax" else f"auroc_gain_over_{name}"
        scores[key] = combine_scores(sub, scores["type2_auroc"], scores[f"{name}_type2_auroc"])
    if "temperature" in trials:
        errors = scores["temperature_calibration_error"], scores["calibration_error"]
        scores["calibration_gain_over_temperature"] = combine_scores(sub, *errors)
    return scores


def score_stopping(trials: Mapping[str, np.ndarray], stop_at: float) -> dict[str, float]:
    """The control gives every trial the same deadline: the ticks that stopping early takes on average."""
    correct = split_by_tick(trials, "correct")
    (ticks,), (accuracy,) = speed_accuracy(expit(split_by_tick(trials, "log_odds")), correct, [stop_at])
    deadline_accuracy = np.interp(ticks, 1 + np.arange(len(correct)), correct.mean(1))
    return dict(zip(STOPPING_METRICS, (ticks, 1 - ticks / len(correct), accuracy, deadline_accuracy), strict=True))
