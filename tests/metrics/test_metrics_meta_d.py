import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

from metacog.metrics import Undefined, meta_d, rating_counts, ratings

pytestmark = pytest.mark.filterwarnings("error")
EXAMPLE = [52, 32, 35, 37, 26, 12, 4, 2], [2, 5, 15, 22, 33, 38, 40, 45]


def fit_simulated_observer(sensitivity, bias=0.0, noise=0.0, trial_count=60_000):
    rng = np.random.default_rng(0)
    stimuli = np.arange(trial_count) % 2
    evidence = rng.normal((stimuli - 0.5) * sensitivity) - bias
    confidence = np.abs(evidence) + rng.normal(0, noise, trial_count)
    return meta_d(*rating_counts(stimuli, evidence > 0, ratings(confidence), 4))


def compute_expected_counts(d_prime, true_meta_d, criterion):
    """Responses from an observer with d′, and ratings for each response from one with meta-d′."""
    centres = np.array([[-0.5], [0.5]]) - criterion / d_prime
    edges = np.array([-np.inf, -1.4, -0.9, -0.3, 0, 0.5, 0.8, 1.5, np.inf])
    cells = np.diff(ndtr(edges - centres * true_meta_d)).reshape(2, 2, 4)
    responses = ndtr(centres * d_prime * [-1, 1])[..., None]
    return (1e7 * responses * cells / cells.sum(axis=2, keepdims=True)).reshape(2, 8)


def test_fits_the_standard_example():
    fit = meta_d(*EXAMPLE)
    assert (fit.d_prime, fit.meta_d) == pytest.approx((1.53499, 1.63376), abs=1e-5)
    assert fit.m_ratio == fit.meta_d / fit.d_prime
    assert (fit.reason, fit.cautions) == (None, ())


@pytest.mark.parametrize(
    ("counts_s1", "counts_s2", "expected"),  # the values are the output of metadpy 0.1.2, with padding
    [
        ([60, 25, 10, 5], [8, 17, 30, 45], 1.437333),
        ([90, 40, 30, 6, 2, 0], [20, 25, 35, 30, 18, 12], 1.090709),
        ([3, 5, 9, 14, 20, 15, 9, 4], [8, 12, 17, 20, 11, 6, 3, 0], -0.487472),
    ],
)
def test_agrees_with_metadpy(counts_s1, counts_s2, expected):
    assert meta_d(counts_s1, counts_s2).meta_d == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("criterion", [-0.8, 0, 0.3])
@pytest.mark.parametrize(("d_prime", "expected"), [(0.5, 0.3), (1.5, 0), (1.5, -0.7), (1, 2), (3, 2.5)])
def test_recovers_the_parameters_of_its_model(d_prime, expected, criterion):
    fit = meta_d(*compute_expected_counts(d_prime, expected, criterion))
    assert (fit.d_prime, fit.meta_d) == pytest.approx((d_prime, expected), abs=1e-3)


@pytest.mark.parametrize(("sensitivity", "bias"), [(1, 0), (1.5, 0.5), (2.5, -0.3)])
def test_an_ideal_observer_has_an_m_ratio_of_one(sensitivity, bias):
    assert fit_simulated_observer(sensitivity, bias).m_ratio == pytest.approx(1, abs=0.05)


def test_noise_in_confidence_lowers_the_m_ratio_to_zero():
    low_noise, high_noise, only_noise = (fit_simulated_observer(1.5, noise=noise).m_ratio for noise in (0.3, 1, 1000))
    assert 1 > low_noise > high_noise > only_noise
    assert only_noise == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(
    ("counts_s1", "counts_s2", "reason"),
    [
        ([80, 0, 0, 20], [20, 0, 0, 80], "constant"),
        ([80, 0, 20, 0], [20, 0, 80, 0], "constant"),
        ([80, 20], [20, 80], "constant"),
        ([30, 21, 20, 30], [20, 30, 31, 20], "near zero"),
        ([60, 40, 0, 0], [0, 0, 40, 60], "every trial was correct"),
        ([0, 0, 40, 60], [60, 40, 0, 0], "every trial was wrong"),
        ([600, 400, 0, 0], [4, 6, 0, 0], "one response"),
        ([60, 40, 5, 3], [0, 0, 0, 0], "one stimulus"),
        ([0, 0, 0, 0], [0, 0, 0, 0], "no data"),
        ([], [], "no data"),
        ([9, 5, 2, math.inf], [1, 2, 5, 9], "finite"),
    ],
)
def test_degenerate_tables_are_undefined(counts_s1, counts_s2, reason):
    fit = pickle.loads(pickle.dumps(meta_d(counts_s1, counts_s2)))
    assert reason in fit.reason
    assert fit.meta_d.reason == fit.m_ratio.reason == fit.reason


@pytest.mark.parametrize(("confidence", "reason"), [([0.7] * 6, "constant"), ([*range(5), math.nan], "finite")])
def test_degenerate_confidence_is_undefined_from_trials_to_fit(confidence, reason):
    counts = rating_counts([0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 0], ratings(confidence), 4)
    assert reason in meta_d(*counts).reason


def test_unreliable_fits_have_cautions():
    (negative,) = meta_d(*EXAMPLE[::-1]).cautions
    (few_trials,) = meta_d([10, 8, 4, 2], [2, 4, 8, 10]).cautions
    (few_errors,) = meta_d([100, 80, 2, 1], [20, 40, 80, 100]).cautions
    assert "negative" in negative
    assert "100 trials" in few_trials
    assert "false alarms" in few_errors


@pytest.mark.parametrize(
    ("counts_s1", "counts_s2", "cause"),
    [([1, 2, 3], [1, 2, 3], "even length"), ([1, -2], [1, 2], "got -2"), ([1, 2], [1], "lengths differ")],
)
def test_invalid_counts_raise_with_the_cause(counts_s1, counts_s2, cause):
    with pytest.raises(ValueError, match=cause):
        meta_d(counts_s1, counts_s2)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(0, 60), min_size=12, max_size=12))
def test_swapping_the_stimuli_keeps_the_estimate(cells):
    fit, mirrored = (meta_d(*np.reshape(table, (2, 6))) for table in (cells, cells[::-1]))
    assert math.isfinite(fit.meta_d) or isinstance(fit.meta_d, Undefined)
    assert mirrored.meta_d == pytest.approx(fit.meta_d, abs=1e-3, nan_ok=True)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.sampled_from([0, 0, 1, 3, 40, 5000]), min_size=16, max_size=16))
def test_the_fit_converges_on_sparse_and_unbalanced_tables(cells):
    assert meta_d(cells[:8], cells[8:]).reason != "the fit did not converge"
