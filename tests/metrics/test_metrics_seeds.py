import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from metacog.metrics import (
    Undefined,
    compute_linear_contrast,
    compute_paired_contrast,
    contrast,
    interquartile_mean,
    interval,
    probability_of_improvement,
)

pytestmark = pytest.mark.filterwarnings("error")
VALUES, REFERENCE = [0.71, 0.64, 0.69, 0.80], [0.60, 0.62, 0.57, 0.61, 0.66]
STUDY_COUNT = 1500
SCORE_LISTS = st.lists(st.integers(-20, 20), min_size=2, max_size=12)


def test_interval_matches_scipy_and_leaves_out_nan():
    expected = stats.ttest_1samp(VALUES, 0).confidence_interval(0.9)
    result = interval([*VALUES, math.nan, Undefined("diverged")], level=0.9)
    assert result == pytest.approx((4, np.mean(VALUES), *expected))


def test_contrast_matches_scipy_with_a_bonferroni_correction():
    welch = stats.ttest_ind(VALUES, REFERENCE[:4], equal_var=False)
    result = contrast([*VALUES, math.nan], REFERENCE[:4], comparisons=5)
    assert (result.low, result.high) == pytest.approx(welch.confidence_interval(0.99))
    assert (result.p, result.z) == pytest.approx((5 * welch.pvalue, welch.statistic))
    assert [type(field) for field in result] == [float] * 6 + [bool]


def test_the_effect_size_is_hedges_g():
    cohens_d = stats.ttest_ind(VALUES, REFERENCE).statistic * math.sqrt(1 / 4 + 1 / 5)
    exact_correction = math.gamma(7 / 2) / (math.sqrt(7 / 2) * math.gamma(3))
    assert contrast(VALUES, REFERENCE).effect_size == pytest.approx(cohens_d * exact_correction, rel=2e-3)


@pytest.mark.parametrize("seed_count", [3, 10, 100])
def test_intervals_cover_the_mean(seed_count):
    intervals = map(interval, np.random.default_rng(0).normal(2, 3, (STUDY_COUNT, seed_count)))
    assert 0.93 <= np.mean([result.low <= 2 <= result.high for result in intervals]) <= 0.97


@pytest.mark.parametrize("seed_count", [3, 10, 100])
@pytest.mark.parametrize("scale", [1, 4])
def test_welch_contrast_controls_the_false_positive_rate(seed_count, scale):
    values, reference = np.random.default_rng(0).normal(size=(2, STUDY_COUNT, seed_count))
    contrasts = list(map(contrast, scale * values, reference))
    assert 0.02 <= np.mean([result.significant for result in contrasts]) <= 0.065
    assert np.mean([result.low <= 0 <= result.high for result in contrasts]) >= 0.93


@pytest.mark.parametrize(("seed_count", "reference_count", "scale"), [(3, 100, 1), (3, 10, 4), (10, 100, 4)])
def test_unequal_groups_control_the_false_positive_rate(seed_count, reference_count, scale):
    rng = np.random.default_rng(0)
    values, reference = rng.normal(size=(STUDY_COUNT, seed_count)), rng.normal(size=(STUDY_COUNT, reference_count))
    assert 0.02 <= np.mean([result.significant for result in map(contrast, scale * values, reference)]) <= 0.065


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(SCORE_LISTS, SCORE_LISTS, st.integers(0, 40), st.integers(1, 20))
def test_the_interval_and_p_agree(values, reference, shift, comparisons):
    result = contrast(np.add(values, shift), reference, comparisons)
    assert result.significant == (result.p < 0.05) == (result.low > 0 or result.high < 0)


@pytest.mark.parametrize(
    ("values", "reference", "reason"),
    [
        ([1], [2, 3], "2 seeds"),
        ([0.1] * 3, [0.7] * 7, "varies"),
        ([math.nan], [2, 3], "no data"),
        ([1, math.inf], [2, 3], "finite"),
    ],
)
def test_an_untestable_contrast_is_not_significant(values, reference, reason):
    _, *fields, significant = contrast(values, reference)
    assert significant is False
    assert all(reason in field.reason for field in fields)


def test_one_constant_group_is_a_one_sample_test():
    assert contrast(VALUES, [0.5] * 4).p == pytest.approx(stats.ttest_1samp(VALUES, 0.5).pvalue)


def test_interval_handles_few_or_equal_seeds():
    assert interval([0.1] * 3) == (3, 0.1, 0.1, 0.1)
    assert interval([4])[:2] == (1, 4)
    assert "2 seeds" in interval([4]).low.reason
    assert "no data" in interval([math.nan]).mean.reason


def test_robust_summaries_leave_out_nan():
    assert interquartile_mean([1000, 3, 4, 5, 6, -50, 2, 7, math.nan]) == 4.5
    assert probability_of_improvement([1, 2, math.nan], [1, 0]) == 3.5 / 4
    assert interquartile_mean([]).reason == probability_of_improvement([], [1]).reason == "there are no data"


@pytest.mark.parametrize("option", [{"level": 95}, {"comparisons": 0}])
def test_contrast_names_an_invalid_option(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        contrast(VALUES, REFERENCE, **option)


def test_masked_values_are_left_out():
    masked = np.ma.masked_greater([*VALUES, 1e6], 1)
    assert interval(masked) == interval(list(masked)) == interval(VALUES)
    assert interquartile_mean(masked) == interquartile_mean(VALUES)
    assert probability_of_improvement(REFERENCE, masked) == probability_of_improvement(REFERENCE, VALUES)
    assert contrast(masked, REFERENCE) == contrast(VALUES, REFERENCE)
    expected = compute_paired_contrast(VALUES, REFERENCE[:4])
    assert compute_paired_contrast(masked, REFERENCE) == expected
    assert compute_linear_contrast([masked, REFERENCE], [1, -1]) == expected


def test_paired_contrast_matches_scipy_on_the_complete_pairs():
    expected = stats.ttest_rel(VALUES, REFERENCE[:4])
    result = compute_paired_contrast([*VALUES, math.nan], REFERENCE, comparisons=5)
    assert (result.low, result.high) == pytest.approx(expected.confidence_interval(0.99))
    assert result.p == pytest.approx(5 * expected.pvalue)
    unpaired = contrast(VALUES, REFERENCE[:4])
    assert (result.z, result.effect_size) == pytest.approx((unpaired.z, unpaired.effect_size))
    assert [type(field) for field in result] == [float] * 6 + [bool]


@pytest.mark.parametrize("seed_count", [3, 10, 100])
@pytest.mark.parametrize("seed_deviation", [0, 3])
@pytest.mark.parametrize("weights", [[1, -1], [1, -1, -1, 1]], ids=["paired", "interaction"])
def test_linear_contrast_controls_the_false_positive_rate(seed_count, seed_deviation, weights):
    rng = np.random.default_rng(seed_count)
    scales = np.arange(1, len(weights) + 1)[:, None]
    studies = scales * rng.normal(size=(STUDY_COUNT, len(weights), seed_count))
    studies += seed_deviation * rng.normal(size=(STUDY_COUNT, 1, seed_count))
    assert 0.035 <= np.mean([compute_linear_contrast(study, weights).significant for study in studies]) <= 0.065


def test_rounding_error_is_not_significant():
    reference = np.random.default_rng(0).random(50)
    shifted = compute_paired_contrast(reference + 0.1, reference)
    assert shifted.difference == pytest.approx(0.1)
    assert "same for every seed" in shifted.p.reason
    additive = compute_linear_contrast([reference + shift for shift in (0, 0.1, 0.2, 0.3)], [1, -1, -1, 1])
    assert (additive.difference, additive.significant) == (0, False)


@pytest.mark.parametrize(
    ("values", "weights", "message"),
    [([[1, 2]], [1, -1], r"values .* \(1, 2\)"), ([1, 2], [1, -1], "values"), ([[1, 2], [3, 4]], [0, 0], "weights")],
)
def test_linear_contrast_names_an_invalid_argument(values, weights, message):
    with pytest.raises(ValueError, match=message):
        compute_linear_contrast(values, weights)
