"""The metrics of multi-agent trials."""

from collections.abc import Mapping

import numpy as np

from metacog.metrics import Undefined, score_trials
from metacog.storage.results import group_by_condition


def compute_equality(returns: np.ndarray) -> float:
    """1 − the Gini coefficient of the players' `returns`, with negative ones counted as 0."""
    gains = returns.clip(min=0)
    if not gains.any():
        return Undefined("no player has a positive return")
    return 1 - np.abs(gains[:, None] - gains).sum() / (2 * len(gains) * gains.sum())


def score_multi_agent(trials: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The condition `episodes` has a row for each episode and player; the main one, for each step and player."""
    conditions = group_by_condition(trials)
    episodes, steps = conditions["episodes"], conditions[""]
    returns = episodes["return"].reshape(-1, episodes["player"].max())
    equalities = [value for value in map(compute_equality, returns) if not np.isnan(value)]
    scores = {name: episodes[name].mean() for name in ("return", "scripted_return", "random_return")}
    scores |= {
        "equality": float(np.mean(equalities)) if equalities else compute_equality(returns[0]),
        "entropy": steps["entropy"].mean(),
    } | score_trials(steps)
    if "log_odds" in steps:
        deserved, is_high = steps["deserved"], steps["log_odds"] > 0
        accuracy: float = Undefined("all steps deserved the same wager")
        if 0 < deserved.mean() < 1:
            accuracy = (is_high[deserved].mean() + 1 - is_high[~deserved].mean()) / 2
        scores["wager_balanced_accuracy"] = accuracy
    return scores | {f"return_of_player_{player + 1}": value for player, value in enumerate(returns.mean(0))}
