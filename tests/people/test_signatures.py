import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from metacog.people import compute_signatures, plot_signatures
from metacog.report.signatures import FIGURE_TEXTS, tabulate_network_trials, tabulate_signatures
from metacog.storage.results import CellResults

SHAPE = 4, 6000


def simulate_columns():
    """Observers whose confidence is the magnitude of their evidence, raised by positive evidence."""
    rng = np.random.default_rng(0)
    stimulus, positive_evidence, emphasis = rng.integers(2, size=(3, *SHAPE))
    strength = rng.choice([0.25, 0.75, 1.25], SHAPE)
    evidence = rng.normal((2 * stimulus - 1) * strength)
    return {
        "stimulus": stimulus == 1,
        "response": evidence > 0,
        "confidence": abs(evidence) + 0.3 * positive_evidence,
        "reaction_time": np.exp(-abs(evidence)) + 0.1 * emphasis,
        "strength": strength,
        "emphasis": emphasis.astype(float),
        "positive_evidence": positive_evidence.astype(float),
    }


COLUMNS = simulate_columns()
TRIALS = pd.DataFrame({name: values.ravel() for name, values in COLUMNS.items()})
TRIALS["subject"] = np.arange(SHAPE[0]).repeat(SHAPE[1]).astype(str)


def select_curve(points, signature, series=""):
    return points[(points.signature == signature) & (points.series == series)]


def make_network_cell(trials):
    return CellResults({"model": "network"}, {}, "", "", [], {}, np.arange(SHAPE[0]), {}, trials, {}, {}, {})


def test_a_network_trial_without_a_reaction_time_is_kept():
    choices, times = np.array([[0, 1, np.nan]]), np.array([[np.nan, 2, 3]])
    trials = tabulate_network_trials({"stimulus": choices, "response": choices, "reaction_time": times})
    assert trials.stimulus.tolist() == [0, 1]


def test_signatures_match_signal_detection_theory():
    points = compute_signatures(TRIALS)
    assert set(points.signature) == set(FIGURE_TEXTS)
    curve = select_curve(points, "psychometric")
    assert curve.x.tolist() == [-1.25, -0.75, -0.25, 0.25, 0.75, 1.25]
    assert curve["mean"].to_numpy() == pytest.approx(norm.cdf(curve.x), abs=0.025)
    for series, sign in [("correct", 1), ("error", -1)]:  # the folded X, from the mean of a truncated normal
        curve = select_curve(points, "confidence_by_strength", series)
        expected = sign * curve.x + norm.pdf(curve.x) / norm.cdf(sign * curve.x) + 0.15
        assert curve["mean"].to_numpy() == pytest.approx(expected, abs=0.05)
    assert select_curve(points, "accuracy_by_confidence")["mean"].is_monotonic_increasing
    assert select_curve(points, "chronometric", "correct")["mean"].is_monotonic_decreasing
    assert np.diff(select_curve(points, "speed_accuracy_tradeoff", "by emphasis").x) == pytest.approx([0.1], abs=0.02)
    assert np.diff(select_curve(points, "positive_evidence_bias", "accuracy")["mean"]) == pytest.approx([0], abs=0.02)
    assert np.diff(select_curve(points, "positive_evidence_bias", "confidence")["mean"]) > 0.1


def test_each_subject_counts_once_and_missing_times_are_left_out():
    times = [1, 2, 3, np.nan, 10]
    trials = pd.DataFrame({"subject": list("aaaab"), "stimulus": 1, "response": 1, "reaction_time": times})
    curve = select_curve(compute_signatures(trials), "reaction_time_quantiles", "correct")
    assert curve["mean"].tolist() == pytest.approx([5.6, 5.8, 6, 6.2, 6.4])
    assert set(curve.n) == {2}


def test_a_staircase_is_binned():
    points = compute_signatures(TRIALS[["subject", "stimulus", "response"]].assign(strength=np.log(TRIALS.confidence)))
    assert len(points) == 9  # five bins for each stimulus, of which the weakest are at 0
    assert points.x.tolist() == pytest.approx((-points.x[::-1]).tolist())


def test_networks_get_the_points_that_people_get_and_a_panel_for_each_condition():
    evidence_test = {f"evidence/{name}": COLUMNS[name] for name in COLUMNS if name != "emphasis"}
    main_test = {name.replace("confidence", "certainty"): values for name, values in COLUMNS.items()}
    cell = make_network_cell(main_test | evidence_test)
    tables = tabulate_signatures([cell])
    pd.testing.assert_frame_equal(tables["network"], compute_signatures(TRIALS))
    assert set(tables["network, evidence"].signature) == {"positive_evidence_bias"}
    panel_counts = {plot.name: len(plot.figure.axes) for plot in plot_signatures([cell])}
    assert panel_counts == dict.fromkeys(FIGURE_TEXTS, 1) | {"positive_evidence_bias": 2}


def test_a_choice_among_more_than_two_has_no_signatures():
    assert tabulate_signatures([make_network_cell(COLUMNS | {"stimulus": COLUMNS["stimulus"] * 2})]) == {}
