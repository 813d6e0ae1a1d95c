from functools import partial

import numpy as np
import pytest
import torch

import metacog
from metacog.components import Cascade
from metacog.report.signatures import FIGURE_TEXTS, tabulate_signatures
from metacog.tasks import Discrimination
from metacog.testing import parametrize_with_checks


@parametrize_with_checks(
    [partial(Discrimination, updates=4, batch_size=16, test_trial_count=60, cascade=Cascade(3))], max_steps=4
)
def test_the_task_passes_the_contracts(component, check):
    check(component)


def test_the_network_approaches_the_ideal_observer(trained_run):
    scores = {name: values[0] for name, values in trained_run.cells[0].metrics.items()}
    assert scores["ideal/accuracy"] - 0.05 < scores["accuracy"] < scores["ideal/accuracy"]
    assert scores["type2_auroc"] > 0.7
    assert scores["threshold_effect"] > 0
    assert scores["positive_evidence_bias"] > 0


def test_the_trials_allow_every_signature(trained_run):
    tables = tabulate_signatures(trained_run.cells)
    assert {name for table in tables.values() for name in table["signature"]} == FIGURE_TEXTS.keys()
    assert tables["speed"].sort_values("level")["x"].is_monotonic_increasing


def test_the_ideal_observer_is_calibrated():
    torch.manual_seed(0)
    batch, _ = (task := Discrimination(noise=1.5, pedestal=1)).sample_trials(50_000)
    trials = task.compute_ideal_trials(batch)
    for rows in trials["certainty"].argsort().chunk(5):
        assert trials["correct"][rows].float().mean().item() == pytest.approx(
            trials["certainty"][rows].mean().item(), abs=0.015
        )


def test_the_response_comes_when_the_activation_exceeds_the_falling_threshold():
    task = Discrimination(tick_noise=0, cascade=Cascade(ticks=4, rate=0.5, start="rest"))
    with torch.no_grad():
        task.network[2].weight.zero_()
        task.network[2].bias.fill_(-1)
    # The activation is -0.5, -0.75, -0.875, -0.9375, and the threshold is scaled by 0.75, 0.5, 0.25, 0.
    columns = task.respond(torch.zeros(4, 2), torch.tensor([0.6, 1.4, 3.0, 100.0]))
    assert columns["reaction_time"].tolist() == [1, 2, 3, 4]
    assert not columns["response"].any()


def test_without_components_the_response_takes_one_tick_and_has_no_confidence():
    (scores,) = (task := Discrimination(cascade=None, wager=None, test_trial_count=50)).evaluate()
    assert task.trials["reaction_time"].unique().tolist() == [1]
    assert "type2_auroc" not in scores
    assert np.isfinite(scores["ideal/type2_auroc"])


@pytest.mark.usefixtures("skip_report_page")
def test_noise_is_a_test_condition(trained_run, tmp_path):
    (noisy,) = metacog.evaluate_run(trained_run.path, {"model.noise": 3}, tmp_path, quiet=True).cells
    for name in ("accuracy", "ideal/accuracy"):
        assert noisy.metrics[name] < trained_run.cells[0].metrics[name] - 0.05


def test_forward_makes_the_decision_of_the_main_test():
    task, inputs = Discrimination(tick_noise=0, threshold=0.1).eval(), torch.randn(20, 2)
    torch.testing.assert_close(task(inputs), task.respond(inputs, torch.full((20,), 0.1)))


def test_one_threshold_has_no_effect_to_report():
    (scores,) = Discrimination(thresholds=(1.0,), test_trial_count=60).evaluate()
    assert "one level" in scores["threshold_effect"].reason
