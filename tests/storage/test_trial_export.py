"""trials.csv reproduces the report, by code that shares nothing with metacog.metrics."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from data.write_format1 import RUNS, get_overrides
from scipy.optimize import minimize
from scipy.special import ndtr, ndtri
from sklearn.metrics import accuracy_score, roc_auc_score

import metacog
from metacog.cli import main

DETECTION = {"accuracy", "type2_auroc", "wager_auroc"}
AGENT = {"error_auroc", "wager_auroc"}
EXPECTED_METRICS = {
    "grammar_sweep": DETECTION | {"grammaticality_accuracy", "meta_d"},
    "blindsight": DETECTION | {"subthreshold/accuracy", "subthreshold/type2_auroc", "low_vision/type2_auroc"},
    "digits": DETECTION,
    "nback": DETECTION | {"meta_d"},
    "sarl": AGENT,
    "continual": AGENT,
}


def estimate_meta_d(trials):
    """Maniscalco and Lau's likelihood, with four ratings and 1/8 added to each count."""
    cells = np.where(trials.Responses == 1, 3 + trials.Confidence, 4 - trials.Confidence).astype(int)
    counts = np.array([np.bincount(cells[trials.Stimuli == stimulus], minlength=8) for stimulus in (0, 1)]) + 1 / 8
    z_false_alarm, z_hit = ndtri(counts[:, 4:].sum(1) / counts.sum(1))
    relative_criterion = -(z_hit + z_false_alarm) / 2 / (z_hit - z_false_alarm)

    def compute_loss(parameters):
        below, above = np.exp(parameters[1:]).reshape(2, 3).cumsum(1)
        edges = relative_criterion * parameters[0] + np.r_[-np.inf, -below[::-1], 0, above, np.inf]
        joint = np.diff(ndtr(edges - parameters[0] * np.array([[-0.5], [0.5]]))).reshape(2, 2, 4)
        return -counts.ravel() @ np.log(joint / joint.sum(2, keepdims=True)).ravel() / counts.sum()

    return minimize(compute_loss, [0.0] + [-1.0] * 6, jac="3-point", tol=1e-9).x[0]


def compute_accuracy(trials):
    if trials.Stimuli.notna().all():  # blindsight's seeds of format 1 have no locations
        assert accuracy_score(trials.Stimuli, trials.Responses) == pytest.approx(trials.Accuracy.mean())
    return trials.Accuracy.mean()


def compute_letter_accuracy(trials):
    return trials.slots_right.sum() / trials.slots_answered.sum()


ESTIMATORS = {
    "accuracy": lambda trials: (compute_letter_accuracy if "slots_right" in trials else compute_accuracy)(trials),
    "grammaticality_accuracy": compute_accuracy,
    "type2_auroc": lambda trials: roc_auc_score(trials.Accuracy, trials.certainty),
    "meta_d": estimate_meta_d,
    "wager_auroc": lambda trials: roc_auc_score(trials.deserved, trials.log_odds),
    "error_auroc": lambda trials: roc_auc_score(trials.small_error, trials.log_odds),
}


def check_report(run):
    """Recompute each defined value that has an estimator. Returns the pairs of metric and seed that were checked."""
    assert main(["report", str(run), "--trials"]) == 0
    trials, report, checked = pd.read_csv(run / "trials.csv"), pd.read_csv(run / "results.csv"), set()
    assert set(trials.Subject) == set(report.seed)
    for row in report.dropna().to_dict("records"):
        condition, _, metric = row["metric"].rpartition("/")
        rows = (trials.Subject == row["seed"]) & (trials.condition == (condition or "main"))
        if "model.setting" in row:
            rows &= trials["model.setting"] == row["model.setting"]
        if metric in ESTIMATORS and condition != "stopping":  # a prefix of the classifier's metrics, with no trials
            tolerance = 1e-3 if metric == "meta_d" else 1e-9
            assert ESTIMATORS[metric](trials[rows]) == pytest.approx(row["value"], abs=tolerance), row
            checked.add((row["metric"], row["seed"]))
    return checked


@pytest.mark.parametrize("name", EXPECTED_METRICS)
def test_exported_trials_reproduce_the_report_in_old_and_added_seeds(name, copy_format1_run, skip_report_page):
    run, overrides = copy_format1_run(name), get_overrides(name)
    old_jobs = {path: path.read_bytes() for path in run.glob("jobs/*/*.pt")}
    seed_count = 2 * overrides["seeds"]
    recipe = run / "recipe.yaml" if name in ("digits", "sarl", "continual") else RUNS[name][0]  # for their defaults
    results = metacog.run(recipe, overrides | {"seeds": seed_count}, run, workers=1, quiet=True)
    assert all(path.read_bytes() == content for path, content in old_jobs.items())
    assert results.cells[0].seeds.tolist() == list(range(seed_count))
    assert check_report(run) >= set(product(EXPECTED_METRICS[name], range(seed_count)))


@pytest.mark.parametrize("name", ["marl", "self_model"])
def test_exported_trials_reproduce_the_report_of_a_new_run(name, working_directory, skip_report_page):
    overrides = get_overrides(name) | {"model.wager": "metacog.components.SecondOrderWager"}
    run = metacog.run(name, overrides, "run", workers=1, quiet=True).path
    assert check_report(run) == set(product(AGENT, [0]))


def test_a_format_1_run_of_a_users_game_exports_trials_and_cannot_be_extended(copy_format1_run, skip_report_page):
    run = copy_format1_run("marl")
    assert check_report(run) == set(product(AGENT, [0]))
    with pytest.raises(metacog.RecipeError, match=r"format 1.*matching_game"):
        metacog.run(run / "recipe.yaml", {"seeds": 2}, run, workers=1, quiet=True)


def test_correct_and_log_odds_give_accuracy_and_confidence_without_padding(write_run):
    short = {"correct": torch.tensor([[True, False]] * 2), "log_odds": torch.tensor([[4.0, 1.0]] * 2)}
    long = {"correct": torch.ones(2, 8, dtype=torch.bool), "log_odds": torch.linspace(-1, 1, 16).view(2, 8)}
    trials = metacog.Results(write_run([{"trials": short}, {"trials": long}])).trials()
    assert trials.Accuracy.tolist() == [1, 0] * 2 + [1] * 16
    assert trials.Confidence.tolist() == [4, 1] * 2 + [1, 1, 2, 2, 3, 3, 4, 4] * 2
    assert trials.certainty.equals(trials.log_odds)


def test_a_diverged_seed_has_no_judgement(write_run):
    record = {"metrics": {"accuracy": torch.tensor([1, torch.nan])}, "reasons": {"accuracy": [None, "diverged"]}}
    trials = metacog.Results(write_run([record | {"trials": {"correct": torch.tensor([[True], [False]])}}])).trials()
    assert (trials.Accuracy.mean(), trials.correct.tolist()) == (1, [1, 0])


def test_columns_of_different_lengths_get_rows_of_their_own(write_run):
    trials = metacog.Results(write_run([{"trials": {"error": torch.ones(2, 3), "loss": torch.ones(2)}}])).trials()
    assert (trials.error.count(), trials.loss.count(), len(trials)) == (6, 2, 8)
