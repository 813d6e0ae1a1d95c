"""Retention, forgetting and transfer, from the returns of every game after every stage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metacog.metrics import Undefined, contrast

RANDOM, UNTRAINED, TRAINED = range(3)
"""Rows of the returns: random play, the network before training, and from there on the network after each stage."""

DEFINITIONS = (
    "A game's score is (return − random) / (just learned − random). Retention is the final score; backward transfer "
    "is that minus 1; forgetting is the best score since the game was learned minus the final one. All three are "
    "means over every game but the last. Forward transfer is the score just before a game's stage minus the "
    "untrained network's, over every game but the first. A game not learned clearly above random has no score. "
    "Online retention is the mean score of the earlier games, at the worst evaluation after the first stage."
)


class OnlineReturns(NamedTuple):
    """All evaluations during training. Each field has the shape `(evaluation_count, game_count)`.

    Attributes:
        means: The mean returns, with NaN for a game that was not played.
        stages: The stage in progress, from 1.
        in_review: Whether its play had ended.
    """

    means: np.ndarray
    stages: np.ndarray
    in_review: np.ndarray


def is_above_random(returns: np.ndarray, random_returns: np.ndarray) -> bool:
    """Whether the episodes' returns are clearly higher than those of random play. NaN is padding."""
    gain = contrast(returns, random_returns)
    return bool(gain.difference > 0 and (gain.significant or np.nanmin(returns) > np.nanmax(random_returns)))


def score_transfer(
    mean_returns: np.ndarray, above_random: np.ndarray, games: Sequence[str], online: OnlineReturns
) -> dict[str, float]:
    """The metrics of `DEFINITIONS`, and each game's own.

    Args:
        mean_returns: Shape `(row_count, game_count)`.
        above_random: `is_above_random` for each of them.
        games: The games' names, in order.
        online: The evaluations within the stages, and at their ends.
    """
    by_game: dict[str, float] = {}
    retention, forgetting, forward, online_scores = [], [], [], []
    for index, game in enumerate(games):
        means, stage = mean_returns[:, index].astype(float), TRAINED + index
        scale = means[stage] - means[RANDOM] if (is_learned := above_random[stage, index]) else np.nan
        scores = (means - means[RANDOM]) / scale
        returns = {"learned_return": means[stage], "return": means[-1], "random_return": means[RANDOM]}
        by_game |= {f"{game}/{name}": value for name, value in returns.items()}
        if index < len(games) - 1:
            unlearned = Undefined(f"{game} was never learned clearly above random")
            by_game[f"{game}/retention"] = scores[-1] if is_learned else unlearned
            retention.append(scores[-1])
            online_scores.append((online.means[:, index] - means[RANDOM]) / scale)
            forgetting.append(scores[stage:-1].max() - scores[-1])
        if index:
            forward.append(scores[stage - 1] - scores[UNTRAINED])
    defined = [value for value in retention if not np.isnan(value)]
    return {
        "retention": average_scores(retention),
        **score_online_retention(np.reshape(online_scores, (-1, len(online.means))).T, online),
        "worst_retention": min(defined) if defined else average_scores(retention),
        "forgetting": average_scores(forgetting),
        "backward_transfer": average_scores([value - 1 for value in retention]),
        "forward_transfer": average_scores(forward),
    } | by_game


def score_online_retention(scores: np.ndarray, online: OnlineReturns) -> dict[str, float]:
    """`scores` has a row for each evaluation, and a column for each game but the last."""
    stages, in_review = online.stages[:, 0], online.in_review[:, 0]
    names = "online_retention", "retention_before_review"
    if np.isnan(online.means[:, 0]).any():
        return dict.fromkeys(names, Undefined("the returns within the stages were not recorded"))
    means = [average_scores(list(row[: stage - 1])) for row, stage in zip(scores, stages, strict=True)]
    worst = min((mean for mean in means if not np.isnan(mean)), default=means[-1])
    return dict(zip(names, (worst, means[np.flatnonzero(~in_review)[-1]]), strict=True))


def score_joint_training(mean_returns: np.ndarray, games: Sequence[str]) -> dict[str, float]:
    """Each game's own metrics of `score_transfer`."""
    rows = {"learned_return": -1, "return": -1, "random_return": RANDOM}
    return {
        f"{game}/{name}": float(mean_returns[row, index])
        for index, game in enumerate(games)
        for name, row in rows.items()
    }


def average_scores(values: list[float]) -> float:
    if not values:
        return Undefined("there is only one game")
    if np.isnan(values).all():
        return Undefined("none of its games was learned clearly above random")
    return float(np.nanmean(values))
