"""Subjects' trials as the counts that the likelihoods read."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from metacog.metrics import ratings

MAX_LEVEL_COUNT, BINNED_LEVEL_COUNT = 12, 6
TIME_QUANTILES = [0.1, 0.3, 0.5, 0.7, 0.9]


@dataclass(frozen=True)
class Counts:
    """A subject has one row in each of its conditions.

    Attributes:
        judgements: Shape `(row_count, level_count, 2, 2, rating_count)`, by strength, stimulus, response and rating.
        times: Shape `(row_count, level_count, 2, 6)`, by strength, stimulus and time bin.
        time_edges: Shape `(row_count, 5)`: the logarithms of the reaction times between the bins.
        median_time: The median reaction time of all rows, or NaN if none has one.
    """

    judgements: Tensor
    times: Tensor
    time_edges: Tensor
    median_time: float

    @property
    def level_count(self) -> int:
        return self.judgements.shape[1]

    @property
    def rating_count(self) -> int:
        return self.judgements.shape[-1]

    @property
    def has_level(self) -> Tensor:
        """Shape `(row_count, level_count)`: whether a row has trials of a strength."""
        return self.judgements.flatten(2).any(2)

    def split_rows(self, size: int) -> list[Self]:
        """Consecutive chunks of at most `size` rows."""
        chunks = zip(self.judgements.split(size), self.times.split(size), self.time_edges.split(size), strict=True)
        return [type(self)(*chunk, self.median_time) for chunk in chunks]


def index_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """The columns of `read_trials` that a fit uses, with the indices `row` and `level`, and the flag `is_held_out`.

    Every second trial of a row, strength and stimulus is held out. More than `MAX_LEVEL_COUNT` strengths are binned by
    each row's quantiles, and trials without a strength form a level of their own.
    """
    row = trials.groupby([*trials.attrs["conditions"], "subject"], sort=False).ngroup()
    strength, time = (trials.get(name, pd.Series(np.nan, trials.index)) for name in ("strength", "reaction_time"))
    if strength.nunique() > MAX_LEVEL_COUNT:
        strength = strength.dropna().groupby(row).transform(ratings, BINNED_LEVEL_COUNT).reindex(trials.index)
    indexed = trials[["stimulus", "response", "rating"]].astype(int)
    indexed = indexed.assign(row=row, level=strength.factorize(sort=True, use_na_sentinel=False)[0])
    is_held_out = indexed.groupby(["row", "level", "stimulus"]).cumcount() % 2 == 1
    return indexed.assign(reaction_time=time.where((time > 0) & np.isfinite(time)), is_held_out=is_held_out)


def count_trials(indexed: pd.DataFrame, rating_count: int, is_counted: pd.Series | None = None) -> Counts:
    """Count the result of `index_trials`: all of it, or the trials for which `is_counted` is true."""
    counted = indexed if is_counted is None else indexed[is_counted]
    design_shape = indexed["row"].max() + 1, indexed["level"].max() + 1, 2

    def count_outcomes(trials: pd.DataFrame, outcomes: list[np.ndarray], shape: tuple[int, ...]) -> Tensor:
        counts = np.zeros(design_shape + shape, np.float32)
        np.add.at(counts, (trials["row"], trials["level"], trials["stimulus"], *outcomes), 1)
        return torch.from_numpy(counts)

    judgements = count_outcomes(counted, [counted["response"], counted["rating"] - 1], (2, rating_count))
    timed = counted.dropna()
    edges = np.ones((design_shape[0], len(TIME_QUANTILES)))
    for row, times in timed.groupby("row")["reaction_time"]:
        edges[row] = np.quantile(times, TIME_QUANTILES)
    bins = (timed[["reaction_time"]].to_numpy() > edges[timed["row"]]).sum(1)
    times = count_outcomes(timed, [bins], (len(TIME_QUANTILES) + 1,))
    return Counts(judgements, times, torch.from_numpy(edges).log().float(), timed["reaction_time"].median())
