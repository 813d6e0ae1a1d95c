import math
import pickle
from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.functional.classification import binary_auroc

from metacog import metrics
from metacog.metrics import Undefined

pytestmark = pytest.mark.filterwarnings("error")
deterministic = settings(derandomize=True, deadline=None, max_examples=50, database=None)
z = NormalDist().inv_cdf
TWO_COLUMN_METRICS = [
    metrics.d_prime,
    metrics.criterion,
    metrics.auroc,
    metrics.type2_auroc,
    metrics.calibration_error,
    metrics.brier_score,
]
STIMULI, RESPONSES = [0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 0]


def test_undefined_is_a_nan_that_keeps_its_reason():
    value = pickle.loads(pickle.dumps(Undefined("no errors")))
    assert math.isnan(value)
    assert (value.reason, str(value), repr(value)) == ("no errors", "nan", "Undefined('no errors')")


@pytest.mark.parametrize("function", TWO_COLUMN_METRICS)
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: np.array(x, dtype=bool),
        lambda x: np.array(x[::-1], dtype=float)[::-1],
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        lambda x: torch.tensor(x)[:, None],
        lambda x: list(torch.tensor(x, dtype=torch.float32, requires_grad=True)),
    ],
    ids=["bool", "view", "bf16", "column", "list-of-tensors"],
)
def test_every_container_gives_the_same_float(function, convert):
    value = function(convert(STIMULI), convert(RESPONSES))
    assert type(value) is float
    assert value == function(STIMULI, RESPONSES)


@pytest.mark.parametrize("function", TWO_COLUMN_METRICS)
@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [([], [], "no data"), ([0, math.nan], [0, 1], "finite"), ([0, 1], [0, math.inf], "finite")],
)
def test_empty_or_non_finite_data_are_undefined(function, first, second, reason):
    assert reason in function(first, second).reason


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (metrics.d_prime, ([0, 1], [0]), "stimuli has 2, responses has 1"),
        (metrics.criterion, ([-1, 1], [0, 1]), "stimuli must be 0 or 1, got -1"),
        (metrics.auroc, (["low", "high"], [0, 1]), "confidence must be a sequence of numbers"),
        (metrics.auroc, (np.eye(2), np.eye(2)), "one-dimensional"),
        (metrics.type2_auroc, ([0, 1], [0.3, 1]), "correct must be 0 or 1"),
        (metrics.brier_score, ([2, 0], [0, 1]), "between 0 and 1"),
        (metrics.calibration_error, ([1, 0], [0, 1], 0), "bins"),
        (metrics.wager_metrics, ([1, 0], [0, 1], [1]), "correct has 1"),
        (metrics.wager_metrics, ([1], [1], [1], math.nan), "threshold"),
        (metrics.ratings, ([0.1, 0.2], 2.5), "levels"),
        (metrics.rating_counts, ([0], [1], [5], 4), "from 1 to 4, got 5"),
    ],
)
def test_invalid_input_raises_with_the_cause(function, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        function(*arguments)


def test_d_prime_and_criterion_follow_their_definitions():
    assert metrics.d_prime(STIMULI, RESPONSES) == pytest.approx(z(3 / 4) - z(1 / 3))
    assert metrics.criterion(STIMULI, RESPONSES) == pytest.approx(-(z(3 / 4) + z(1 / 3)) / 2)


def test_extreme_rates_move_by_half_a_trial():
    assert metrics.d_prime(STIMULI, STIMULI) == pytest.approx(z(3.5 / 4) - z(0.5 / 3))


def test_one_class_is_undefined():
    assert metrics.d_prime([1, 1], [0, 1]).reason == "only one stimulus was shown"
    assert metrics.type2_auroc([0.2, 0.9], [1, 1]).reason == "every trial was correct"
    assert metrics.type2_auroc([0.2, 0.9], [0, 0]).reason == "every trial was wrong"


@deterministic
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 1))))
def test_auroc_matches_torchmetrics_with_ties(trials):
    eighths, labels = torch.tensor([(3, 0), (3, 1), *trials]).T
    assert metrics.auroc(eighths, labels) == pytest.approx(binary_auroc(eighths / 8, labels).item(), abs=1e-6)


def test_calibration_error_and_brier_score_follow_their_definitions():
    confidence, labels = [0.1, 0.3, 0.8], [0, 1, 1]
    assert metrics.calibration_error(confidence, labels, bins=2) == pytest.approx(2 / 3 * 0.3 + 1 / 3 * 0.2)
    assert metrics.calibration_error(confidence, labels) == pytest.approx((0.1 + 0.7 + 0.2) / 3)
    assert metrics.brier_score(confidence, labels) == pytest.approx((0.01 + 0.49 + 0.04) / 3)


def test_wager_metrics_follow_their_definitions():
    result = metrics.wager_metrics([0.9, 0.5, 0.7, 0.1, 0.2], [1, 1, 0, 0, 0], [1, 1, 1, 0, 1])
    assert list(result.items()) == [
        ("wager_accuracy", 3 / 5),
        ("wager_baseline", 3 / 5),
        ("high_wager_rate", 2 / 5),
        ("wager_auroc", 5 / 6),
        ("type2_auroc", 1.0),
    ]
    assert {type(value) for value in result.values()} == {float}


@deterministic
@given(st.lists(st.booleans(), min_size=1))
def test_the_baseline_is_the_better_constant_bet(deserved):
    low, high = (metrics.wager_metrics([bet] * len(deserved), deserved, deserved) for bet in (0, 1))
    assert low["wager_baseline"] == max(low["wager_accuracy"], high["wager_accuracy"])


def test_a_diverged_wager_is_not_scored_as_a_low_one():
    result = metrics.wager_metrics([math.nan, 0.2], [0, 1], [0, 1])
    assert [type(value) for value in result.values()] == [Undefined] * 5


def test_ratings_are_quantiles():
    assert metrics.ratings([8, 1, 2, 3, 4, 5, 6, 700]).tolist() == [4, 1, 1, 2, 2, 3, 3, 4]
    assert metrics.ratings([]).tolist() == []


@deterministic
@given(st.lists(st.integers(-5, 5), min_size=1), st.integers(2, 8))
def test_ratings_keep_order_ties_and_some_variation(confidence, levels):
    confidence = np.sort(confidence)
    rated = metrics.ratings(confidence, levels)
    assert 1 <= rated[0] <= rated[-1] <= levels
    assert (np.diff(rated) >= 0).all()
    assert not np.diff(rated)[np.diff(confidence) == 0].any()
    assert (rated[0] < rated[-1]) == (confidence[0] < confidence[-1])


def test_rating_counts_run_from_confident_s1_to_confident_s2():
    counts = metrics.rating_counts([0, 0, 0, 1, 1], [0, 0, 1, 1, 0], [3, 3, 1, 3, 1], levels=3)
    assert np.array(counts).tolist() == [[2, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [
        ([4, 4, 4, 4, 4, 3, 1], [4, 4, 4, 4, 4, 3, 1]),
        ([0, 0, 0, 0, 0, 1, 2, 3], [1, 1, 1, 1, 1, 2, 3, 4]),
        ([0.5, 0.75, 1, 1, 1, 1, 1, 1, 1, 1], [1, 2, 3, 3, 3, 3, 3, 3, 3, 3]),
    ],
)
def test_ratings_do_not_merge_discrete_confidence(confidence, expected):
    assert metrics.ratings(confidence).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bins", [10, 20])
def test_a_confidence_on_an_edge_is_in_the_upper_bin_in_every_dtype(dtype, bins):
    for edge in range(1, bins):
        below, on_edge = (edge - 0.5) / bins, edge / bins
        confidence = torch.tensor([below, on_edge], dtype=dtype)
        expected = pytest.approx((1 - below + on_edge) / 2, abs=0.002)
        assert metrics.calibration_error(confidence, [1, 0], bins) == expected
        assert metrics.CalibrationError(bins)(confidence, [1, 0]).item() == expected


def test_a_confidence_of_one_is_in_the_last_bin():
    assert metrics.calibration_error([0.8, 1.0], [1, 0], bins=4) == pytest.approx(0.4)


@pytest.mark.parametrize("function", [*TWO_COLUMN_METRICS, metrics.selective_accuracy])
@pytest.mark.parametrize("convert", [np.ma.array, list])
def test_a_trial_that_is_masked_in_any_column_is_left_out(function, convert):
    first, second = np.ma.masked_equal([9, *STIMULI, 1], 9), np.ma.masked_equal([0, *RESPONSES, 9], 9)
    assert function(convert(first), convert(second)) == function(STIMULI, RESPONSES)


def test_masked_values_do_not_count_in_ratings_counts_or_intervals():
    rated = metrics.ratings(np.ma.masked_equal([0.1, 9, 0.2, 0.3, 9, 0.4], 9), levels=2)
    assert rated.tolist() == [1, None, 1, 2, None, 2]
    assert metrics.rating_counts([1] * 6, [1] * 6, rated, levels=2)[1].tolist() == [0, 0, 2, 2]
    counts = np.ma.masked_equal([30, 20, 10, 999], 999)
    assert metrics.meta_d(counts, [5, 10, 20, 30]) == metrics.meta_d([30, 20, 10, 0], [5, 10, 20, 30])
    assert metrics.interval(counts)[:2] == (3, 20)


def test_score_trials_computes_what_its_columns_allow():
    correct, log_odds = np.array([True, False, True, False]), np.array([2.0, 1.0, 0.5, -1.0])
    assert metrics.score_trials({"correct": correct}) == {"accuracy": 0.5}
    scores = metrics.score_trials({"correct": correct, "log_odds": log_odds, "certainty": -log_odds})
    assert (scores["wager_auroc"], scores["type2_auroc"]) == (0.75, 0.25)
    scores = metrics.score_trials({"small_error": correct, "log_odds": log_odds, "deserved": ~correct})
    assert (scores["wager_auroc"], scores["error_auroc"]) == (0.25, 0.75)
    assert not {"accuracy", "type2_auroc"} & scores.keys()
