from itertools import product

import numpy as np
import pandas as pd
import pytest
from report_helpers import make_cell
from scipy import stats

from metacog.report.comparisons import analyze_cells, compare_with_constant_bet
from metacog.report.grouping import group_families
from metacog.report.notes import describe_cells
from metacog.report.tables import MAX_SUMMARY_ROWS, build_contrast_tables, summarize_contrasts


def make_sweep(grid):
    """Cells from scores of shape `(*level_counts, seed_count)`, with the keys a, b, c."""
    return [
        make_cell(dict(zip("abc", index, strict=False)), score=grid[index]) for index in np.ndindex(grid.shape[:-1])
    ]


def index_effects(analysis):
    return {
        tuple((key, value) for key, (value, _) in effect.levels.items()): (effect, result)
        for effect, result in analysis.effects
    }


@pytest.mark.parametrize(
    ("seeds", "run_test", "rows", "reference_rows"),
    [
        (range(10), stats.ttest_rel, slice(10), slice(10)),
        (range(4), stats.ttest_rel, slice(4), slice(4)),
        (range(5, 15), stats.ttest_rel, slice(5), slice(5, 10)),
        (range(8, 18), stats.ttest_ind, slice(2, 10), slice(8)),
        (range(10, 26), stats.ttest_ind, slice(16), slice(10)),
    ],
    ids=["equal", "subset", "half shared", "few shared", "disjoint"],
)
def test_runs_are_paired_on_their_shared_seeds(seeds, run_test, rows, reference_rows):
    rng, is_paired = np.random.default_rng(0), run_test is stats.ttest_rel
    reference, values = rng.normal(size=10), rng.normal(1, 2, len(seeds))
    cells = [make_cell({"run": "a"}, score=reference), make_cell({"run": "b"}, seeds, score=values)]
    ((_, result),) = analyze_cells(cells).comparisons
    expected = run_test(values[rows], reference[reference_rows], **{} if is_paired else {"equal_var": False})
    assert (result.p, result.low, result.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    (table,) = build_contrast_tables(cells)
    assert table.rows[0]["test"] == ("paired" if is_paired else "Welch")


def make_disjoint_runs(values, reference):
    seeds = range(len(reference), len(reference) + len(values))
    return [make_cell({"run": "a"}, score=reference), make_cell({"run": "b"}, seeds, score=values)]


def test_a_small_group_against_a_larger_one_sets_the_degrees_of_freedom():
    values, reference = np.array([3, 3.5, 4.5]), np.random.default_rng(0).normal(size=10)
    cells = make_disjoint_runs([*values, np.nan], reference)
    cells[0].headline.append("score")  # two contrasts
    (_, result), _ = analyze_cells(cells).comparisons
    statistic = stats.ttest_ind(values, reference, equal_var=False).statistic
    difference = values.mean() - reference.mean()
    expected_interval = stats.t.interval(0.975, 2, difference, difference / statistic)
    assert (result.p, result.low, result.high) == pytest.approx((4 * stats.t.sf(statistic, 2), *expected_interval))
    assert next(build_contrast_tables(cells)).rows[0]["test"] == "Welch-Hsu"
    assert np.isnan(analyze_cells(make_disjoint_runs(values[:1], reference)).comparisons[0][1].p)


def test_an_undefined_seed_leaves_out_its_pair():
    cells = make_sweep(np.array([[1, 2, np.nan, 4, 7], [2, np.nan, 9, 6, 7.5]]))
    ((comparison, result),) = analyze_cells(cells).comparisons
    assert comparison.seed_counts == (3,)
    assert result.p == pytest.approx(stats.ttest_rel([2, 6, 7.5], [1, 4, 7]).pvalue)


def test_effects_match_a_repeated_measures_anova():
    from statsmodels.stats.anova import AnovaRM

    rng = np.random.default_rng(1)
    grid = rng.normal(size=(2, 2, 2, 30)) + 3 * rng.normal(size=30)
    grid[1] += 0.4
    grid[1, 1] += 0.6
    grid[1, :, 1] -= 0.6
    frame = pd.DataFrame(np.ndindex(grid.shape), columns=[*"abc", "seed"]).assign(score=grid.ravel())
    anova = AnovaRM(frame, "score", "seed", within=[*"abc"]).fit().anova_table
    analysis = analyze_cells(make_sweep(grid))
    assert [":".join(effect.levels) for effect, _ in analysis.effects] == ["a", "b", "c", "a:b", "a:c", "b:c"]
    for effect, result in analysis.effects:
        row = anova.loc[":".join(effect.levels)]
        error = (result.high - result.difference) / stats.t.isf(0.025 / analysis.test_count, 29)
        assert (result.difference / error) ** 2 == pytest.approx(row["F Value"])
        assert result.p == pytest.approx(min(1, analysis.test_count * row["Pr > F"]))


def test_each_level_is_contrasted_with_the_first():
    grid = np.random.default_rng(2).normal(size=(3, 4, 2, 6))
    effects, marginal = index_effects(analyze_cells(make_sweep(grid))), grid.mean((2, 3))
    assert len(effects) == (2 + 3 + 1) + (2 * 3 + 2 * 1 + 3 * 1)
    for a, b in product((1, 2), (1, 2, 3)):
        assert effects[(("b", b),)][1].difference == pytest.approx(marginal[:, b].mean() - marginal[:, 0].mean())
        expected = marginal[a, b] - marginal[a, 0] - marginal[0, b] + marginal[0, 0]
        assert effects[("a", a), ("b", b)][1].difference == pytest.approx(expected)


def test_effects_average_over_the_strata_that_define_the_metric():
    grid = np.random.default_rng(3).normal(size=(3, 2, 5))
    grid[0, 1, 4] = np.nan
    cells = make_sweep(grid)[:-1]  # the last cell is unfinished
    effect, result = index_effects(analyze_cells(cells))[(("b", 1),)]
    assert (effect.seed_count, effect.stratum_count, effect.max_stratum_count) == (4, 2, 3)
    assert result.difference == pytest.approx((grid[:2, 1, :4] - grid[:2, 0, :4]).mean())
    assert "2 of 3" in [row["strata"] for row in next(build_contrast_tables(cells)).rows]


@pytest.mark.parametrize(("seed_count", "seed_deviation"), [(3, 0), (3, 3), (100, 0), (100, 3)])
def test_a_factorial_report_controls_the_familywise_error_rate(seed_count, seed_deviation):
    rng, false_positives = np.random.default_rng(0), []
    for _ in range(500):
        grid = rng.normal(size=(2, 2, seed_count)) + seed_deviation * rng.normal(size=seed_count)
        effects, comparisons = analyze_cells(make_sweep(grid))
        false_positives.append(any(result.significant for _, result in effects + comparisons))
    assert np.mean(false_positives) <= 0.065


def test_the_largest_sweep_is_analysed_and_summarised():
    grid = np.random.default_rng(4).normal(size=(10, 10, 10, 8))
    grid[3] += 1
    effects, contrasts = build_contrast_tables(make_sweep(grid))
    assert (len(effects.rows), len(contrasts.rows)) == (3 * 9 + 3 * 81, 900)
    assert len(effects.rows) > MAX_SUMMARY_ROWS
    assert [(row["effect"], row["values"]) for row in summarize_contrasts(effects).rows] == [("a", "3 vs 0")]


def test_runs_with_different_sweeps_are_matched_on_their_shared_keys():
    labels = [{"run": "a", "k": 1}, {"run": "a", "k": 2}, {"run": "b", "k": 2, "j": 0}, {"run": "c"}]
    families = group_families([make_cell(cell_labels, score=[0]) for cell_labels in labels])
    assert [[cell.labels for cell in family] for family in families] == [[labels[0], labels[3]], labels[1:3]]


@pytest.mark.parametrize(
    ("accuracy", "rate", "verdict"),
    [
        ([0.9, 0.91, 0.92], 0.2, "better"),
        ([0.7, 0.9, 0.95], 0.2, "unclear"),
        ([0.7, 0.8, 0.8], 0.2, "no better"),
        ([0.8, 0.8, 0.8], 0.0, "always low"),
        ([0.2, 0.2, 0.2], 1.0, "always high"),
    ],
)
def test_a_wager_is_judged_against_the_constant_bet(accuracy, rate, verdict):
    cell = make_cell({}, wager_accuracy=accuracy, wager_baseline=[0.8] * 3, high_wager_rate=[rate] * 3)
    assert compare_with_constant_bet(cell.metrics) == verdict
    assert any("constant bet" in note for note in describe_cells([cell])) == (verdict != "better")
