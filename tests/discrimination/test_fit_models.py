"""The likelihoods, the optimiser and parameter recovery."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.miscmodels.ordinal_model import OrderedModel

import metacog
from metacog.fitting import likelihood
from metacog.fitting.counts import count_trials, index_trials
from metacog.fitting.detection import NoisySignalDetection, SignalDetection
from metacog.fitting.readout import Readout
from metacog.fitting.run import mask_unobserved

RECOVERY = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/recovery.py"))


def index_design(subject_count, trial_count, level_count, **columns):
    indices = np.arange(subject_count * trial_count)
    design = {"subject": indices // trial_count, "stimulus": indices % 2, "strength": indices // 2 % level_count}
    trials = pd.DataFrame(design | {"response": 0, "rating": 1} | columns)
    trials.attrs["conditions"] = []
    return index_trials(trials)


@pytest.fixture
def task(trained_run):
    torch.manual_seed(0)
    return metacog.load(trained_run.path)


def test_half_of_each_design_cell_is_held_out():
    indexed = index_design(3, 40, 2)
    assert (indexed.groupby(["row", "level", "stimulus"])["is_held_out"].mean() == 0.5).all()
    assert count_trials(indexed, 2, indexed["is_held_out"]).judgements.sum() == 60


def test_a_continuous_strength_is_binned_and_a_missing_one_is_a_level():
    strength = np.where(np.arange(130) < 120, np.arange(130) / 7, np.nan)
    assert index_design(1, 130, 1, strength=strength)["level"].tolist() == [*np.arange(6).repeat(20), *[6] * 10]


def test_signal_detection_reaches_the_optimum_of_an_ordered_probit(monkeypatch):
    monkeypatch.setattr(likelihood, "LAPSE_RATE", 0)
    indexed = index_design(1, 3000, 2)
    regressors = np.eye(2)[indexed["level"]] * (indexed[["stimulus"]].to_numpy() - 0.5)
    evidence = regressors @ [0.7, 2.0] + np.random.default_rng(0).normal(size=len(indexed))
    category = np.digitize(evidence, [-1.2, -0.3, 0.2, 0.9, 1.4])
    counts = count_trials(indexed.assign(response=category // 3, rating=np.array([3, 2, 1, 1, 2, 3])[category]), 3)
    expected = OrderedModel(category, regressors).fit(method="bfgs", disp=False)
    parameters = likelihood.fit_model(model := SignalDetection(counts), counts)
    total = likelihood.compute_log_likelihood(model.predict_trials(parameters, counts).judgements, counts.judgements)
    assert model.parameter_count == len(expected.params)
    assert total.item() == pytest.approx(expected.llf, abs=0.05)
    assert parameters["sensitivity"][0].tolist() == pytest.approx(expected.params[:2], abs=0.01)


def test_noisy_signal_detection_without_noise_is_plain_signal_detection():
    counts = count_trials(index_design(1, 8, 2), 3)
    parameters = {"sensitivity": [[0.5, 2]], "bias": [0.3], "criteria": [[[-1, 0], [-0.5, 0.4]]]}
    parameters = {name: torch.tensor(value) for name, value in (parameters | {"metacognitive_noise": [0.0]}).items()}
    plain, noisy = (
        cls(counts).predict_trials(parameters, counts)[0] for cls in (SignalDetection, NoisySignalDetection)
    )
    torch.testing.assert_close(noisy, plain, atol=0.005, rtol=0)
    torch.testing.assert_close(noisy.sum((3, 4)), torch.ones(1, 2, 2))


@pytest.mark.parametrize("is_ideal", [False, True])
def test_the_likelihood_is_the_distribution_of_the_simulated_trials(task, is_ideal):
    indexed = index_design(2, 60_000, 6, reaction_time=1.0)
    model = Readout(task, count_trials(indexed, 4), is_ideal)
    parameters = RECOVERY["sample_parameters"](2, model.mean_strength)
    counts = count_trials(indexed.assign(**model.simulate_trials(parameters, indexed)), 4)
    judgements, times = model.predict_trials(parameters, counts)
    torch.testing.assert_close(judgements, counts.judgements / 5000, atol=0.035, rtol=0)
    if not is_ideal:
        torch.testing.assert_close(times, counts.times / 5000, atol=0.035, rtol=0)


def test_a_strength_without_trials_is_not_reported_and_leaves_the_sensory_noise_alone(task, monkeypatch):
    monkeypatch.setattr(likelihood, "STEP_COUNT", 10)
    monkeypatch.setattr("metacog.fitting.readout.SAMPLES_PER_CELL", 4)
    indexed = index_design(2, 40, 1).assign(level=lambda trials: trials["row"], response=lambda trials: trials.stimulus)
    counts = count_trials(indexed.assign(reaction_time=np.where(indexed["row"], np.nan, 1)), 2)
    model = Readout(task, counts)
    parameters = mask_unobserved(likelihood.fit_model(model, counts), counts)
    expected = torch.where(torch.eye(2).bool(), model.mean_strength, np.nan)
    torch.testing.assert_close(parameters["strengths"], expected, equal_nan=True)
    assert parameters["non_decision_time"].isnan().tolist() == [False, True]


def test_parameters_are_recovered(task, monkeypatch):
    monkeypatch.setattr(likelihood, "STEP_COUNT", 120)
    correlations = RECOVERY["measure_recovery"](task, subject_count=12, trial_count=12_000)
    assert len(correlations) == 18
    assert min(correlations.values()) >= 0.9, correlations
