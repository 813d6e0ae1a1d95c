from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

import metacog
from metacog.cli import main
from metacog.components import Cascade, EpisodicStore, SecondOrderWager, TeacherDistiller
from metacog.rl.buffer import Segments
from metacog.runner.memory import declares_cohorts
from metacog.tasks import SingleAgent
from metacog.tasks.sarl.games import GAMES
from metacog.tasks.sarl.plots import compute_relative_returns

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")

SMALL = {"frames": 640, "warm_up": 200, "replay": 400, "episodes": 2, "episode_cap": 40, "hidden": 32}
SMALL |= {"batch": 64, "round": 8}


@pytest.fixture(autouse=True)
def shorten_wager_test(monkeypatch):
    monkeypatch.setattr("metacog.tasks.sarl.trials.STEP_COUNT", 50)


@pytest.fixture
def train_agent(make_trainer):
    def fit_agent(trainer=None, agent_class=SingleAgent, **arguments):
        torch.manual_seed(0)
        (trainer or make_trainer()).fit(agent := agent_class(**SMALL | arguments))
        return agent

    return fit_agent


def run_recipe(overrides=None, recipe="sarl", **options):
    small = {"seeds": 1} | {f"model.{name}": value for name, value in SMALL.items()}
    return metacog.run(recipe, small | (overrides or {}), quiet=True, **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("setting", "game"), list(enumerate([*GAMES, "Acrobot-v1"], start=1)))
def test_every_setting_and_game_trains_under_a_plain_trainer(train_agent, setting, game):
    agent = train_agent(setting=setting, env=game)
    (scores,) = agent.evaluate()
    assert agent.get_curve_step() == int(agent.actor.replay.step_count) * 16 == 640
    assert np.isfinite([scores[name] for name in ("return", "greedy_return", "random_return")]).all()
    assert ("wager_auroc" in scores) == (setting >= 3)


def create_segments():
    """Two transitions with a reward of 2, both by action 1."""
    never = torch.zeros(2, 1, dtype=torch.bool)
    return Segments(torch.zeros(3, 1, 4), torch.ones(2, 1).long(), torch.full((2, 1), 2.0), never, never, ~never)


def test_td_targets_select_online_evaluate_by_the_target_and_widen_the_gap():
    agent = SingleAgent("CartPole-v1", action_gap=0.5, double=True, gamma=0.1, trace_decay=0.25, target_epsilon=0)
    agent.q.forward = lambda states: torch.tensor([0.0, 1.0]).expand(len(states), 2)
    agent.target_q.forward = lambda states: torch.tensor([5.0, 3.0]).expand(len(states), 2)
    expected = np.array([2 + 0.1 * (0.75 * 3 + 0.25 * 2.3), 2.3]) - 0.5 * (5 - 3)
    assert agent.compute_td_targets(create_segments())["td_targets"][:, 0].tolist() == pytest.approx(expected)
    agent.action_gap, agent.design = 0, agent.design._replace(double=False, trace_decay=1, target_epsilon=0.5)
    assert agent.compute_td_targets(create_segments())["td_targets"][:, 0].tolist() == pytest.approx([2.245, 2.45])


@pytest.mark.parametrize(("log_odds", "trace_decay"), [(-99, 1), (0, 0.75), (99, 0.5)])
def test_confidence_scales_the_weight_of_a_bootstrapped_value(log_odds, trace_decay):
    agent = SingleAgent("CartPole-v1", confidence_bootstraps=True, trace_decay=0.75)
    agent.wager.forward = lambda inputs, _: torch.full((len(inputs),), float(log_odds))
    modulated = agent.compute_td_targets(create_segments())
    agent.confidence_bootstraps, agent.design = False, agent.design._replace(trace_decay=trace_decay)
    torch.testing.assert_close(modulated, agent.compute_td_targets(create_segments()))


def test_several_updates_a_step_keep_the_budget_of_frames_and_updates(train_agent):
    agent = train_agent(
        setting=1, actors=64, frames=64 * 21, replay=999, round=10, sequence=4, warm_up=256, frames_per_update=16
    )
    assert (agent.round_length, agent.global_step, agent.get_curve_step()) == (8, 17 * 4, 64 * 21)
    assert agent.actor.replay.step_count == 21


@pytest.mark.parametrize("game", ["space_invaders", "CartPole-v1"])
def test_a_cohort_trains_and_tests_as_its_seeds_do_alone(make_trainer, game):
    torch.manual_seed(0)
    wager = partial(SecondOrderWager, hidden=8, dropout=0)
    options = SMALL | {"wager": wager, "confidence_acts": True, "confidence_bootstraps": True, "episode_cap": 99}
    members = [SingleAgent(game, **options) for _ in range(3)]
    alone, cohort = deepcopy(members[1]), SingleAgent.stack(members)
    for agent in (alone, cohort):
        make_trainer().fit(agent)
    weights = {name: value[1] for name, value in cohort.state_dict().items()}
    torch.testing.assert_close(weights, dict(alone.state_dict()), atol=1e-4, rtol=1e-3)
    assert cohort.evaluate()[1] == pytest.approx(alone.evaluate()[0], abs=0.02, nan_ok=True)
    assert make_trainer().validate(cohort, verbose=False)[0]["val_loss"] > 0


def test_a_detached_wager_does_not_change_the_first_order(train_agent):
    without_wager = train_agent(setting=1).q
    detached, attached = (
        train_agent(setting=3, wager=partial(SecondOrderWager, hidden=8, detach=detach)).q for detach in (True, False)
    )
    assert_same_weights(detached, without_wager)
    assert not torch.equal(attached.encoder.weight, without_wager.encoder.weight)


def test_evaluation_validation_and_epochs_do_not_change_the_weights(train_agent, make_trainer):
    trainer = make_trainer(max_epochs=2, callbacks=EarlyStopping("val_loss"))
    plain, monitored = train_agent(batch=8), train_agent(trainer, batch=8, evaluate_every=200)
    assert (len(plain.curves["return"]), len(monitored.curves["return"])) == (1, 2)
    assert (trainer.current_epoch, trainer.callback_metrics["val_loss"].isfinite()) == (2, True)
    assert_same_weights(plain, monitored)


def test_a_checkpoint_loads_predicts_and_validates(train_agent, make_trainer):
    agent = train_agent(trainer := make_trainer(), env="CartPole-v1", setting=1, batch=8)
    trainer.save_checkpoint("agent.ckpt")
    loaded, states = SingleAgent.load_from_checkpoint("agent.ckpt"), torch.rand(5, 4)
    ((values, _),) = make_trainer().predict(loaded, DataLoader(states, batch_size=5))
    torch.testing.assert_close(values, agent.q(states))
    assert make_trainer().validate(loaded, verbose=False) == make_trainer().validate(agent, verbose=False)
    with pytest.raises(ValueError, match="generates its own data"):
        make_trainer().fit(loaded, DataLoader(states))


@pytest.mark.parametrize(("interval", "expected_count"), [("step", 27), ("epoch", 2)])
def test_a_subclass_scheduler_is_stepped(train_agent, make_trainer, interval, expected_count):
    class ScheduledAgent(SingleAgent):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := torch.optim.SGD(self.q.parameters()), 0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    train_agent(trainer := make_trainer(max_epochs=2, limit_val_batches=0), ScheduledAgent, setting=1)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-3 * 0.9**expected_count)


def test_overrides_of_the_cascade_wager_and_store_change_the_weights(train_agent):
    class HalvingCascade(Cascade):
        def update(self, *arguments):
            return super().update(*arguments) / 2

    class AbsoluteWager(SecondOrderWager):
        def compare(self, inputs, outputs):
            return (inputs - outputs).abs()

    class ManhattanStore(EpisodicStore):
        def score(self, queries, keys):
            return torch.cdist(queries, keys, p=1)

    defaults = {"setting": 4, "cascade": Cascade(ticks=2), "wager": partial(SecondOrderWager, hidden=8)}
    defaults |= {"store": EpisodicStore, "env": "CartPole-v1"}
    baseline = train_agent(**defaults)
    assert len(baseline.evidence_store) == 27 * 16  # the wager's share of each batch
    overrides = {"cascade": HalvingCascade(ticks=2), "wager": partial(AbsoluteWager, hidden=8), "store": ManhattanStore}
    for name, override in overrides.items():
        assert not torch.equal(train_agent(**defaults | {name: override}).wager.bet.weight, baseline.wager.bet.weight)


def test_a_distiller_keeps_the_network_near_its_initial_run(train_agent):
    source_path = str(run_recipe().path)
    source = metacog.load(source_path).q
    free, distilled = (train_agent(init_from=source_path, distiller=item) for item in (None, TeacherDistiller))
    assert_same_weights(distilled.distillers[0].teacher, source)
    free_distance, distance = ((agent.q.encoder.weight - source.encoder.weight).norm() for agent in (free, distilled))
    assert distance < 0.7 * free_distance


def test_each_part_is_replaced_from_a_recipe(write_user_module):
    module = write_user_module("""
        from metacog import rl

        class Environments(rl.VectorEnvironment):
            def __init__(self, bonus: float, **supplied):
                super().__init__(**supplied)
                self.bonus = bonus

            def step(self, *arguments):
                step = super().step(*arguments)
                return step._replace(reward=step.reward + self.bonus)

        class Collector(rl.Collector):
            def select_actions(self, greedy_actions, epsilon, uniforms):
                return greedy_actions

        class Buffer(rl.ReplayBuffer):
            def sample_indices(self, uniforms, *lengths):
                return super().sample_indices(uniforms.sqrt(), *lengths)

        class Returns(rl.LambdaReturns):
            def __call__(self, rewards, *flags):
                return super().__call__(-rewards, *flags)
    """)
    parts = {name: {"class_path": f"{module}.{name.title()}"} for name in ("collector", "buffer", "returns")}
    parts["environments"] = {"class_path": f"{module}.Environments", "init_args": {"bonus": 1.0}}
    common = {"model.env": "CartPole-v1", "model.setting": 1, "model.frames": 300}
    runs = [run_recipe(common | {f"model.{name}": part}, output=name) for name, part in parts.items()]
    weights = [metacog.load(run.path).q.readout.bias for run in [*runs, run_recipe(common)]]
    assert len(torch.stack(weights).unique(dim=0)) == 5


def test_confidence_that_acts_explores_where_the_wager_is_low(train_agent):
    agent = train_agent(confidence_acts=True).eval()
    states = agent.actor.envs.states
    _, epsilon = agent.create_policy(0.1, confidence_acts=True)(states)
    torch.testing.assert_close(epsilon[0], 0.2 * (1 - agent(states[0])[1].sigmoid()))
    agent.shuffle_confidence = True
    assert torch.equal(agent.create_policy(0.1, confidence_acts=True)(states)[1], epsilon.roll(1))


def test_the_paper_network_has_its_size_and_its_equivalent_settings_are_named(capsys):
    short = {"model.frames": 134, "model.warm_up": 130, "model.hidden": 128, "model.wager.hidden": 16}
    results = run_recipe(short | {"model.episode_cap": 5, "sweep": {"model.setting": [1, 2]}}, "sarl_paper")
    first, second = (metacog.load(results.path, cell={"model.setting": setting}).q for setting in (1, 2))
    assert sum(weight.numel() for weight in first.parameters()) == 270_038
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert main(["report", str(results.path)]) == 0
    assert "one algorithm" in capsys.readouterr().out


def test_wager_metrics_are_recomputed_from_the_exported_trials():
    results = run_recipe()
    trials, metrics = results.trials().dropna(subset="value_error"), results.cells[0].metrics
    assert "correct" not in trials
    assert "type2_auroc" not in metrics
    assert trials.small_error.astype(bool).equals(trials.value_error < trials.value_error.quantile(0.5, "lower"))
    expected = {
        "error_auroc": roc_auc_score(trials.small_error, trials.log_odds),
        "wager_auroc": roc_auc_score(trials.deserved, trials.log_odds),
        "wager_accuracy": ((trials.log_odds > 0) == trials.deserved).mean(),
    }
    assert {name: metrics[name][0] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cohort", [1, 2])
def test_a_stopped_run_resumes_to_the_same_results(make_sigterm_callback, cohort):
    overrides = {"trainer.callbacks": make_sigterm_callback(16), "cohort": cohort, "seeds": cohort}
    with pytest.raises(metacog.RunError):
        run_recipe(overrides, output="stopped")
    resumed, uninterrupted = (run_recipe(overrides, output=name) for name in ("stopped", "uninterrupted"))
    assert_same_weights(metacog.load(resumed.path), metacog.load(uninterrupted.path))
    assert resumed.table.equals(uninterrupted.table)
    assert resumed.curves.equals(uninterrupted.curves)


def test_two_ranks_share_the_weights_and_the_budget_but_not_the_data(write_user_module, working_directory):
    module = write_user_module("""
        class SaveState(lightning.Callback):
            def on_train_end(self, trainer, agent):
                state = {"weights": dict(agent.named_parameters()), "replay": agent.actor.replay.state_dict()}
                torch.save(state, f"rank{trainer.global_rank}.pt")
    """)
    run_recipe({"trainer.accelerator": "cpu", "trainer.devices": 2, "trainer.callbacks": f"{module}.SaveState"})
    first, second = (torch.load(working_directory / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert 16 * (first["replay"]["added"] + second["replay"]["added"]) == 640
    assert not torch.equal(first["replay"]["columns"]["action"], second["replay"]["columns"]["action"])


def test_rendering_uses_no_dropout_in_training_mode():
    agent = SingleAgent(setting=3).train()
    first, second = ([frame.tobytes() for frame in agent.render_episode(5)] for _ in range(2))
    assert first == second
    assert agent.training


def test_bf16_trains_and_play_writes_a_gif():
    results = run_recipe({"trainer.precision": "bf16-mixed", "model.confidence_acts": True, "model.env": "freeway"})
    assert np.isfinite(results.curves["value_loss"].dropna()).all()
    assert metacog.load(results.path).q.lateral.abs().sum() > 0  # it starts at zero
    assert main(["play", str(results.path), "--frames", "12"]) == 0
    with Image.open(results.path / "play.gif") as gif:
        assert (gif.n_frames, gif.size) == (12, (370, 240))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model.env breakot", "Did you mean breakout"),
        ("--model.env Pendulum-v1", "needs discrete ones"),
        ("--model.env Blackjack-v1", "FlattenObservation"),
        ("--model.replay 1e12 --model.frames 1e12", "Make model.replay smaller"),
        ("--model.frames 100", "nothing to learn from"),
        ("--model.channels 512", "too many for a wager"),
        ("--model.setting 1 --model.confidence_acts true", "needs a wager"),
        ("--model.distiller TeacherDistiller", "needs a teacher"),
        ("--model.target StrongStimulus", "needs 'strong'"),
        ("--model.setting 2 --model.confidence_bootstraps true", "needs a wager"),
        ("--model.shuffle_confidence true", "has no effect"),
        ("--model.confidence_bootstraps true --model.trace_decay 1", "has no effect"),
        ("--model.confidence_acts true --model.shuffle_confidence true --model.actors 1", "at least 2 actors"),
    ],
)
def test_invalid_options_get_short_errors_before_training(arguments, message, run_invalid_recipe):
    assert message in run_invalid_recipe("sarl", arguments)


def test_the_paper_network_has_the_paper_learner_by_default():
    agent = SingleAgent(network="paper", setting=1)
    assert sum(weight.numel() for weight in agent.q.parameters()) == 270_038
    assert agent.design == (16, 0, False, True, 1, 1, 0, 0, 0, 1)


@pytest.mark.parametrize(
    ("arguments", "expected"), [({}, 128), ({"frames": 9999}, 16), ({"env": "MinAtar/Breakout-v0"}, 16)]
)
def test_only_a_tensor_game_with_a_large_replay_has_many_actors(arguments, expected):
    assert SingleAgent(**arguments).env_count == expected


def test_a_gpu_chooses_a_cohort_only_for_a_tensor_game():
    assert [declares_cohorts(SingleAgent(env)) for env in ("breakout", "CartPole-v1")] == [True, False]


def test_a_study_is_aggregated_over_games_relative_to_its_first_variant():
    sweep = {"model.setting": [1, 2], "model.env": ["CartPole-v1", "FrozenLake-v1"]}
    results = run_recipe({"sweep": sweep, "seeds": 2, "model.frames": 300}, workers=1)
    for cell, values in zip(results.cells, ([1, 3], [10, 30], [2, 3], [5, 40]), strict=True):
        cell.metrics["return"] = np.array(values, float)
    variants, games, returns = compute_relative_returns(results.cells)
    assert (len(variants), games) == (2, sweep["model.env"])
    assert (returns[1] - returns[0]).tolist() == [[0.5, 0], [-0.25, 0.5]]
    (plot,) = SingleAgent.plots(results.cells)
    assert plot.figure.axes[-1].containers[0].lines[0].get_xdata().tolist() == [18.75]
    assert not list(SingleAgent.plots(results.cells[:3]))
