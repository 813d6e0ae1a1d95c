import logging
import runpy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from metacog import FirstOrderOutput, Task
from metacog.components import Cascade, EpisodicStore, SecondOrderWager
from metacog.tasks import ArtificialGrammar, Blindsight, Classifier, NBack, SingleAgent
from metacog.testing import check_task, parametrize_with_checks
from metacog.testing.contracts import CONTRACTS
from metacog.testing.task_harness import TaskHarness

RandomDots = runpy.run_path(Path(__file__).parents[2] / "examples/dots_lab/task.py")["RandomDots"]


class SignTask(Task):
    """Is the first input positive? It uses the shared step."""

    def __init__(self, scale=1.0, wager=SecondOrderWager, **components):
        super().__init__(wager=wager, **components)
        self.steps, self.scale, self.network = 4, scale, nn.Linear(4, 4)

    def sample_batch(self):
        return self.scale * torch.randn(100, 4)

    def compute_first_order(self, network, x):
        y = network(x)
        stimulus, response = x[:, 0] > 0, y[:, 0] > 0
        signals = {"stimulus": stimulus, "response": response, "correct": stimulus == response}
        return FirstOrderOutput(y, x, y, {"task_loss": F.mse_loss(y, x)}, signals)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def build_classifier():
    inputs = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2))
    data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return Classifier(network, data, updates=3, wager_updates=3, cascade=Cascade(3))


@parametrize_with_checks(
    [
        partial(ArtificialGrammar, pretrain_epochs=2, epochs=4, cascade=Cascade(3)),
        partial(Blindsight, epochs=4, cascade=Cascade(3)),
        partial(NBack, updates=4, episodes=4, test_episodes=10),
        partial(SingleAgent, frames=400, warm_up=100, episodes=2, episode_cap=20, round=4, cascade=Cascade(3)),
        build_classifier,
        RandomDots,
        partial(SignTask, store=partial(EpisodicStore, capacity=150), cascade=Cascade(3)),
    ],
    max_steps=6,
)
def test_valid_tasks_pass(component, check):
    check(component)


class SharedGradientNorm(SignTask):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class UnsavedCounter(SignTask):
    batch_count = 0

    def on_train_batch_start(self, *_):
        self.batch_count += 1
        self.scale = self.batch_count


class UnsavedOffset(SignTask):
    supports_vmap = False

    def __init__(self):
        super().__init__()
        self.offset = torch.randn(4)

    def compute_first_order(self, network, x):
        return super().compute_first_order(network, x + self.offset)


class PickledState(SignTask):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["generator"] = np.random.default_rng(0)


class ResponseAsCorrect(SignTask):
    def test_trials(self):
        trials = super().test_trials()
        return {f"easy/{name}": column for name, column in (trials | {"correct": trials["response"]}).items()}


class WrongAuroc(SignTask):
    def score(self, trials):
        return super().score(trials | {"certainty": -trials["log_odds"]})


class WrongAccuracy(SignTask):
    def score(self, trials):
        return super().score(trials) | {"accuracy": 0.999, "late_accuracy": 0.998}


VIOLATIONS = [
    (SharedGradientNorm, "check_seeds_are_independent", "network.weight"),
    (UnsavedCounter, "check_resumption_is_exact", "network.weight"),
    (UnsavedOffset, "check_checkpoint_round_trip", "trial column"),
    (PickledState, "check_resumption_is_exact", "UnpicklingError"),
    (ResponseAsCorrect, "check_correct_matches_response", "easy/correct"),
    (WrongAuroc, "check_metrics_match_trials", "type2_auroc"),
    (WrongAccuracy, "check_metrics_match_trials", "accuracy is 0.999"),
]


@pytest.mark.parametrize(("task_class", "check_name", "detail"), VIOLATIONS)
def test_each_check_detects_its_violation(task_class, check_name, detail):
    with pytest.raises(AssertionError, match=f"^{task_class.__name__} fails {check_name}: .*{detail}"):
        check_task(task_class)


def test_every_check_has_a_violation():
    names = {name for _, name, _ in VIOLATIONS} | {"check_step_can_be_captured"}  # that one never fails
    assert names == {check.__name__ for check in CONTRACTS[TaskHarness]}


def test_a_task_with_a_store_skips_two_checks_with_the_reason():
    skipped = check_task(partial(SignTask, store=EpisodicStore))
    assert list(skipped) == ["check_seeds_are_independent", "check_step_can_be_captured"]
    assert "has an EpisodicStore" in skipped["check_seeds_are_independent"]


def test_checking_leaves_no_files_output_or_global_state(working_directory, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory))
    generator_state = torch.get_rng_state()
    assert check_task(partial(SignTask, scale=2.0), max_steps=3) == {}
    assert not [path for path in working_directory.rglob("*") if not path.name.startswith("torchinductor")]
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert logging.root.manager.disable == logging.NOTSET


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: check_task(SignTask()), "factory: give a Task class"),
        (lambda: check_task(SignTask, max_steps=1), "max_steps: 1"),
        (lambda: check_task(nn.ReLU), "factory: must return a Task"),
        (lambda: parametrize_with_checks([SignTask()]), "task's class or factory"),
    ],
)
def test_invalid_arguments_are_named(invalid_call, message):
    with pytest.raises((TypeError, ValueError, AssertionError), match=message):
        invalid_call()
