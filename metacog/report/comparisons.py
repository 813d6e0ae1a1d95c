"""The contrasts of a report: cell against cell, the effects of a sweep's keys, and the wager against a constant bet."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from metacog.metrics import Contrast, compute_linear_contrast, compute_paired_contrast, contrast, interval
from metacog.metrics.contrasts import needs_hsu_correction
from metacog.storage.results import CellResults

from .grouping import RUN_KEY, group_families, group_items, list_varying_keys

BETTER, UNCLEAR = "better", "unclear"
CONSTANT_BET_TOLERANCE = 0.01


class CellComparison(NamedTuple):
    """`cell` minus `reference`. `seed_counts` is the number of pairs, or for Welch's test the size of each group."""

    cell: CellResults
    reference: CellResults
    metric: str
    test_name: str
    seed_counts: tuple[int, ...]


class Effect(NamedTuple):
    """The main effect of one key, or the interaction of two.

    `levels` maps each key to a value and the reference value that is subtracted from it. The effect is averaged over
    `stratum_count` combinations of the other keys' values, of `max_stratum_count`: those that define `metric`.
    """

    run: str | None
    levels: dict[str, tuple[Any, Any]]
    metric: str
    seed_count: int
    stratum_count: int
    max_stratum_count: int


class Analysis(NamedTuple):
    effects: list[tuple[Effect, Contrast]]
    comparisons: list[tuple[CellComparison, Contrast]]

    @property
    def test_count(self) -> int:
        return len(self.effects) + len(self.comparisons)


type PendingTest = Callable[[int], Contrast]
"""Runs a test, given the number of tests to correct for."""


def analyze_cells(cells: Sequence[CellResults]) -> Analysis:
    """Test every effect and comparison in the headline metrics, with one Bonferroni correction for them all."""
    runs = group_items(cells, lambda cell: cell.labels.get(RUN_KEY))
    effects = [planned for run, run_cells in runs.items() for planned in plan_effects(run, run_cells)]
    comparisons = [
        plan_comparison(cell, reference, metric)
        for reference, *others in group_families(cells)
        for metric in reference.headline
        for cell in others
        if metric in cell.metrics
    ]
    test_count = len(effects) + len(comparisons)
    return Analysis(
        [(effect, run_test(test_count)) for effect, run_test in effects],
        [(comparison, run_test(test_count)) for comparison, run_test in comparisons],
    )


def align_seeds(cells: Sequence[CellResults], metric: str) -> np.ndarray:
    """`metric` with shape `(cell_count, seed_count)` over the union of the seeds, and NaN where a cell lacks it."""
    seeds = np.unique(np.concatenate([cell.seeds for cell in cells]))
    table = np.full((len(cells), len(seeds)), np.nan)
    for row, cell in zip(table, cells, strict=True):
        row[seeds.searchsorted(cell.seeds)] = cell.metrics.get(metric, np.nan)
    return table


def plan_comparison(cell: CellResults, reference: CellResults, metric: str) -> tuple[CellComparison, PendingTest]:
    """Pair the shared seeds, unless each cell has more unshared ones: then use Welch's test on those alone.

    Welch's test needs independent groups, so it never gets a shared seed.
    """
    table = align_seeds([cell, reference], metric)
    is_defined = ~np.isnan(table)
    is_shared = is_defined.all(0)
    pair_count, counts = int(is_shared.sum()), tuple((is_defined & ~is_shared).sum(1).tolist())
    if pair_count >= min(counts):
        name, counts, run_test = "paired", (pair_count,), partial(compute_paired_contrast, *table)
    else:
        name = "Welch-Hsu" if needs_hsu_correction(counts) else "Welch"
        run_test = partial(contrast, *table[:, ~is_shared])
    return CellComparison(cell, reference, metric, name, counts), run_test


def plan_effects(run: str | None, cells: Sequence[CellResults]) -> Iterator[tuple[Effect, PendingTest]]:
    """Every main effect and two-way interaction of a run that sweeps several keys, against each key's first value."""
    keys = list_varying_keys(cells)
    if len(keys) < 2:
        return
    levels = [list(dict.fromkeys(cell.labels[key] for cell in cells)) for key in keys]
    positions = tuple([levels[axis].index(cell.labels[key]) for cell in cells] for axis, key in enumerate(keys))
    grids = {}
    for metric in dict.fromkeys(metric for cell in cells for metric in cell.headline):
        table = align_seeds(cells, metric)
        grids[metric] = np.full((*map(len, levels), table.shape[1]), np.nan)  # an unfinished cell stays NaN
        grids[metric][positions] = table

    for axes in (*combinations(range(len(keys)), 1), *combinations(range(len(keys)), 2)):
        for (metric, grid), indices in product(grids.items(), product(*(range(1, len(levels[a])) for a in axes))):
            selection = np.ix_(*([index, 0] for index in indices))
            # Shape (2 ** len(axes), stratum_count, seed_count). A stratum needs a seed that all of its cells define.
            strata = np.moveaxis(grid, axes, range(len(axes)))[selection].reshape(2 ** len(axes), -1, grid.shape[-1])
            usable = strata[:, ~np.isnan(strata).any(0).all(1)]
            if stratum_count := usable.shape[1]:
                compared = {keys[a]: (levels[a][i], levels[a][0]) for a, i in zip(axes, indices, strict=True)}
                seed_count = int((~np.isnan(usable).any((0, 1))).sum())
                if cells[0].subjects and not seed_count:  # a between-subject key has no paired subjects
                    continue
                weights = np.repeat([1, -1] if len(axes) == 1 else [1, -1, -1, 1], stratum_count) / stratum_count
                effect = Effect(run, compared, metric, seed_count, stratum_count, strata.shape[1])
                yield effect, partial(compute_linear_contrast, usable.reshape(len(weights), -1), weights)


def compare_with_constant_bet(metrics: dict[str, np.ndarray]) -> str | None:
    """Whether one condition's wagers beat the best constant bet, by the paired interval across seeds."""
    if not {"wager_accuracy", "wager_baseline", "high_wager_rate"} <= metrics.keys():
        return None
    gain = interval(metrics["wager_accuracy"] - metrics["wager_baseline"])
    rate = interval(metrics["high_wager_rate"]).mean
    if not gain.n:
        return None
    if gain.low > 0:
        return BETTER
    if min(rate, 1 - rate) < CONSTANT_BET_TOLERANCE:
        return "always high" if rate > 0.5 else "always low"
    return "no better" if gain.mean <= 0 else UNCLEAR
