from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

import metacog
from metacog.callbacks.initial_weights import load_initial_weights
from metacog.cli import main
from metacog.cohort import VmapError
from metacog.components import EpisodicStore, TeacherDistiller
from metacog.tasks import Continual, ElasticDistiller, ExperienceReplay, Rehearsal
from metacog.tasks.continual import transfer
from metacog.tasks.continual.comparison import compute_relative_scores

pytestmark = pytest.mark.usefixtures("working_directory")

GAMES = ["breakout", "space_invaders", "seaquest"]
SMALL = {"envs": GAMES, "frames": 640, "warm_up": 256, "actors": 16, "episodes": 2, "episode_cap": 12, "hidden": 16}
SMALL |= {"setting": 3, "review": 16, "evaluation_frames": 1, "batch": 16, "evaluations": 1}
STAGE_STEPS = 24  # updates, on one device


@pytest.fixture(autouse=True)
def shorten_estimates(monkeypatch):
    monkeypatch.setattr("metacog.tasks.sarl.trials.STEP_COUNT", 20)
    monkeypatch.setattr("metacog.tasks.continual.baselines.FISHER_BATCH_COUNT", 4)


def run_recipe(overrides, recipe="continual", **options):
    small = {"seeds": 1} | {f"model.{name}": value for name, value in SMALL.items()}
    return metacog.run(recipe, small | overrides, quiet=True, **options)


def train_agent(make_trainer, **arguments):
    torch.manual_seed(0)
    make_trainer().fit(agent := Continual(**SMALL | {"store": lambda dim: EpisodicStore(dim, capacity=99)} | arguments))
    return agent


def score_means(means, online_rows=()):
    """`online_rows` are further evaluations, each with its stage, whether it is in a review, and its mean returns."""
    episodes = np.array(means, float)[..., None] + [-0.1, 0.1] * 5
    above_random = [list(map(transfer.is_above_random, row, episodes[transfer.RANDOM])) for row in episodes]
    rows = [*online_rows, *((stage, bool(online_rows), row) for stage, row in enumerate(means[transfer.TRAINED :], 1))]
    stages, in_review, returns = map(np.array, zip(*rows, strict=True))
    online = transfer.OnlineReturns(returns, stages[:, None], in_review[:, None])
    return transfer.score_transfer(episodes.mean(2), np.array(above_random), "abc", online)


def test_the_metrics_follow_their_definitions():
    scores = score_means([[1, 2, 0], [1, 1, 0], [11, 4, 1], [13, 12, 2], [6, 10, 8]])
    assert (scores["a/retention"], scores["b/retention"]) == pytest.approx((0.5, 0.8))
    expected = {"retention": 0.65, "worst_retention": 0.5, "backward_transfer": -0.35, "forgetting": (0.7 + 0.2) / 2}
    expected["retention_before_review"] = expected["online_retention"] = 0.65
    expected["forward_transfer"] = (0.3 + 0.25) / 2
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_online_retention_is_the_mean_of_the_earlier_games_at_the_worst_evaluation():
    means = [[1, 2, 0], [1, 1, 0], [11, 4, 1], [13, 12, 2], [6, 10, 8]]
    rows = [(1, False, [0, np.nan, np.nan]), (2, False, [4, 0, np.nan]), (3, True, [3, 3, 0]), (3, False, [2, 5, 0])]
    scores = score_means(means, rows)
    assert scores["online_retention"] == pytest.approx((0.2 + 0.1) / 2)
    assert (scores["retention"], scores["retention_before_review"]) == pytest.approx((0.65, (0.1 + 0.3) / 2))


@pytest.mark.parametrize("review", [0, 7])
@pytest.mark.parametrize("game_count", [2, 3, 5])
def test_ten_evaluations_are_spread_over_the_later_stages_and_their_reviews(game_count, review):
    agent = Continual([*GAMES, "freeway", "asterix"][:game_count], review=review)
    evaluations = agent.list_evaluations()
    steps = [point.step for point in evaluations]
    assert sum(point.phase.stage > 0 and point.phase.collects for point in evaluations) >= 10
    assert {point.phase for point in evaluations} == set(agent.list_phases())
    assert (steps, steps[-1]) == (sorted(steps), agent.steps)
    assert np.diff(steps).max() <= agent.stage_steps / 3
    assert sum(point.ends_stage for point in evaluations) == game_count


def test_a_game_that_was_never_learned_is_named_and_left_out():
    scores = score_means([[1, 2, 0], [1, 2, 0], [1.01, 2, 0], [1, 12, 0], [9, 7, 8]])
    assert scores["a/retention"].reason == "a was never learned clearly above random"
    assert scores["retention"] == pytest.approx(0.5)


@pytest.mark.parametrize(("setting", "network"), [*((s, "compact") for s in range(1, 7)), (3, "paper")])
def test_every_setting_trains_with_both_teacher_and_store(make_trainer, setting, network):
    agent = train_agent(make_trainer, setting=setting, network=network, distiller=TeacherDistiller)
    assert agent.get_curve_step() == 3 * 640
    assert len(agent.rehearsal.store) == 99
    assert [bool(distiller.peaks.all()) for distiller in agent.distillers] == [True] * (1 + (setting >= 3))
    assert np.isfinite(agent.evaluate()[0]["seaquest/return"])


LEARNABLE = {"frames": 16_000, "exploration_frames": 4_000, "hidden": 32, "evaluation_frames": 1500, "batch": 64}
LEARNABLE |= {"envs": GAMES[:2], "setting": 1, "episode_cap": 200, "learning_rate": 6e-3}
LEARNABLE["store"] = partial(EpisodicStore, capacity=4000)


def test_consolidation_keeps_a_game_while_it_learns_the_next(make_trainer):
    (scores,) = train_agent(make_trainer, **LEARNABLE, review=0, evaluations=2).evaluate()
    assert scores["breakout/learned_return"] > 3 * scores["breakout/random_return"] > 0
    assert scores["online_retention"] > 0.7
    assert scores["space_invaders/return"] > 2 * scores["space_invaders/random_return"]


def test_the_fast_network_learns_the_same_whatever_the_slow_one_does(make_trainer):
    arguments = {"envs": GAMES[:2], "review": 0, "setting": 1}
    first, second = (train_agent(make_trainer, **arguments, temperature=value) for value in (0.1, 10))
    torch.testing.assert_close(first.q.state_dict(), second.q.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.policy_network.readout.weight, second.policy_network.readout.weight)
    adam_state = first.trainer.optimizers[0].state
    assert adam_state[first.policy_network.readout.weight]["step"] == first.steps / 2


def test_a_review_restores_a_game_that_play_forgets(make_trainer):
    arguments = LEARNABLE | {"rehearsal": Rehearsal, "rehearsal_weight": 0, "review": 400}
    (scores,) = train_agent(make_trainer, **arguments).evaluate()
    assert scores["retention"] > max(0.8, scores["retention_before_review"] + 0.25)
    assert scores["online_retention"] == scores["retention_before_review"]


def test_experience_replay_stores_the_sequences_of_its_game_within_the_capacity(make_trainer):
    agent = train_agent(make_trainer, envs=GAMES[:1], setting=1, rehearsal=ExperienceReplay)
    replay, store = agent.actor.replay, agent.rehearsal.store
    segments = replay.read_segments(torch.arange(int(replay.count_segments(8)))[None], 8)
    entries = store.get(store.ids, "state", "action")
    assert entries["state"].shape[:2] == (11, 9)
    for states, actions in zip(replay.unpack_states(entries["state"]), entries["action"], strict=True):
        is_equal = (segments.state[0] == states[:, None]).flatten(2).all(2).all(0)
        assert (is_equal & (segments.action[0] == actions[:, None]).all(0)).any()


def test_elastic_consolidation_holds_the_important_weights(make_trainer):
    def compute_drift(weight):
        distiller = partial(ElasticDistiller, parameter_weight=weight)
        agent = train_agent(make_trainer, envs=GAMES[:2], setting=1, store=None, distiller=distiller)
        importance = agent.distillers[0].importance
        assert torch.cat([value.flatten() for value in importance.parameters()]).mean() == pytest.approx(1, 1e-4)
        assert not importance.sense.mix[:, 4:].any()  # Breakout has four channels
        return agent.distillers[0].parameter_distance(agent.q)

    assert compute_drift(1.0) < 0.1 * compute_drift(1e-9)


def test_joint_training_plays_every_game_with_the_budget_of_the_curriculum(make_trainer):
    agent = train_agent(make_trainer, joint=True, store=None, setting=1)
    assert (agent.global_step, agent.get_curve_step()) == (3 * STAGE_STEPS, 3 * 640)
    states = agent.actor.replay.read_segments(torch.arange(16)[None], 100).state[0]
    has_later_channels = states[..., 4:].flatten(2).any(2).any(0)
    assert has_later_channels.tolist() == [index % 3 > 0 for index in range(16)]
    assert {f"{game}/return" for game in GAMES} <= agent.evaluate()[0].keys()


def test_two_games_before_the_review_have_the_returns_of_fine_tuning(make_trainer):
    arguments = {"envs": GAMES[:2], "setting": 1, "episodes": 50, "evaluation_epsilon": 0.5}
    reviewed = train_agent(make_trainer, **arguments, rehearsal=Rehearsal, rehearsal_weight=0)
    fine_tuned = train_agent(make_trainer, **arguments, store=None)
    before_review, final_returns = reviewed.test_trials()["online/return"][-4], fine_tuned.test_trials()
    assert before_review.item() == pytest.approx(final_returns["evaluations/return"][-2].item())
    assert before_review.item() > 0


@pytest.mark.parametrize("parts", [{}, {"distiller": ElasticDistiller, "rehearsal": ExperienceReplay}])
def test_a_cohort_has_the_weights_stores_and_scores_of_its_seeds_alone(make_trainer, parts):
    torch.manual_seed(2)  # with some seeds, rounding changes a discrete choice, and the two runs drift apart
    options = SMALL | {"setting": 2, "distiller": TeacherDistiller, "store": partial(EpisodicStore, capacity=99)}
    members = [Continual(**options | parts) for _ in range(2)]
    alone, cohort = deepcopy(members[1]), Continual.stack(members)
    for agent in (alone, cohort):
        make_trainer().fit(agent)
    weights, expected = {name: value[1] for name, value in cohort.state_dict().items()}, alone.state_dict()
    stores = [state.pop("rehearsal.store._extra_state")["columns"] for state in (weights, expected)]
    torch.testing.assert_close([weights, stores[0]], [dict(expected), stores[1]], atol=2e-3, rtol=2e-3)
    assert cohort.evaluate()[1] == pytest.approx(alone.evaluate()[0], nan_ok=True)


def test_a_subclass_can_opt_out_of_cohorts():
    class Unstackable(Continual):
        supports_vmap = False

    with pytest.raises(VmapError, match="Unstackable does not support vmap"):
        Unstackable.stack([Unstackable(**SMALL) for _ in range(2)])


def test_a_diverged_seed_does_not_stop_its_cohort(make_trainer):
    options = {"envs": GAMES[:2], "setting": 1, "store": partial(EpisodicStore, capacity=99, metric="cosine")}
    cohort = Continual.stack([Continual(**SMALL | options) for _ in range(2)])
    cohort.q.encoder.weight.data[0] = torch.nan
    make_trainer().fit(cohort)
    assert cohort.find_diverged_seeds() == [True, False]


@pytest.mark.usefixtures("skip_report_page")
def test_a_cohort_of_a_run_resumes_and_is_tested_again_with_a_store_for_each_seed(make_sigterm_callback):
    overrides = {"seeds": 2, "cohort": 2, "model.envs": GAMES[:2], "model.setting": 1, "model.store.capacity": 99}
    overrides["trainer.callbacks"] = make_sigterm_callback(STAGE_STEPS + 4)
    with pytest.raises(metacog.RunError):
        run_recipe(overrides, output="run")
    results = run_recipe(overrides, output="run")
    stores = [metacog.load(results.path, seed).rehearsal.store for seed in (0, 1)]
    assert list(map(len, stores)) == [98, 98]
    assert not torch.equal(*(store.get(store.ids)["keys"] for store in stores))
    assert metacog.evaluate_run(results.path, quiet=True).table.equals(results.table)


def test_validation_does_not_change_the_weights(make_trainer):
    arguments = {"envs": GAMES[:2], "setting": 3, "batch": 4, "distiller": TeacherDistiller}
    plain = train_agent(make_trainer, **arguments)
    validated = train_agent(partial(make_trainer, max_epochs=4), **arguments)
    torch.testing.assert_close(validated.q.state_dict(), plain.q.state_dict(), rtol=0, atol=0)
    assert validated.trainer.callback_metrics["val_loss"].isfinite()


@pytest.mark.usefixtures("skip_report_page")
def test_init_from_gives_the_first_stage_a_teacher(make_trainer):
    source_path = str(run_recipe({"model.envs": GAMES[:1], "model.setting": 1}).path)
    source, arguments = metacog.load(source_path).q, {"envs": GAMES[:1], "setting": 1, "init_from": source_path}
    agents = [train_agent(make_trainer, **arguments, distiller=distiller) for distiller in (None, TeacherDistiller)]
    free_distance, distance = ((agent.q.encoder.weight - source.encoder.weight).norm() for agent in agents)
    assert distance < 0.7 * free_distance


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize("source_store", [{}, {"model.store": None}])
def test_init_from_keeps_the_policy_with_or_without_a_slow_network(source_store):
    path = str(run_recipe({"model.envs": GAMES[:1], "model.setting": 1} | source_store).path)
    states = torch.rand(5, 10, 10, 4) < 0.1
    for store in ({}, {"store": None}):
        load_initial_weights(agent := Continual(**SMALL | store | {"envs": GAMES[:1], "setting": 1}, init_from=path))
        assert torch.equal(agent(states)[0], metacog.load(path)(states)[0])
        assert not agent.notes


def test_restoring_plasticity_shrinks_the_weights_and_keeps_the_values():
    torch.manual_seed(0)
    q, states = Continual(setting=2).q, torch.rand(5, 10, 10, 10) < 0.05
    first_norms = [layer.weight.detach().norm() for layer in (q.sense, q.encoder)]
    for weight in q.parameters():
        weight.data = 3 * weight.data + 0.01
    before = q(states)
    q.restore_plasticity()
    torch.testing.assert_close(q(states), before, rtol=0.01, atol=0.01)
    torch.testing.assert_close([layer.weight.norm() for layer in (q.sense, q.encoder)], first_norms, rtol=0.05, atol=0)


@pytest.mark.parametrize(("keep", "first"), [("random", 0), ("confident", 2), ("doubtful", 1), ("novel", 0)])
def test_each_rule_selects_its_first_state(keep, first):
    rehearsal = Rehearsal(agent=Continual(), store=EpisodicStore(1, capacity=4), keep=keep, batch=1, temperature=1)
    priorities = rehearsal.compute_priorities(torch.tensor([[0.0], [0.1], [5], [5]]), torch.tensor([0.0, -1, 1, 0]))
    assert priorities.argmax() == first
    if keep == "novel":
        assert priorities[1:].tolist() == pytest.approx([0.01, 4.9**2, 0])


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize(("step", "devices"), [(STAGE_STEPS, 1), (3 * STAGE_STEPS + 16 + 8, 1), (STAGE_STEPS + 4, 2)])
def test_resuming_at_a_boundary_or_within_a_stage_or_a_review_is_exact(make_sigterm_callback, step, devices):
    overrides = {
        "model.envs": GAMES[: 2 if devices > 1 else 3],
        "model.distiller": "TeacherDistiller",
        "model.store.capacity": 99,
        "trainer.callbacks": make_sigterm_callback(step),
    }
    overrides |= {"trainer.accelerator": "cpu", "trainer.devices": devices}
    with pytest.raises(metacog.RunError):
        run_recipe(overrides, output="stopped")
    resumed, uninterrupted = (
        metacog.load(run_recipe(overrides, output=name).path) for name in ("stopped", "uninterrupted")
    )
    states = [agent.state_dict() for agent in (resumed, uninterrupted)]
    stores = [state.pop("rehearsal.store._extra_state")["columns"] for state in states]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    torch.testing.assert_close(*stores, rtol=0, atol=0)
    assert len(resumed.rehearsal.store) == 99 - (devices > 1)


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize(
    "arguments",
    [{"joint": True, "store": None}, {"distiller": "ElasticDistiller", "rehearsal": "ExperienceReplay"}],
    ids=["joint", "baselines"],
)
def test_the_other_arms_resume_exactly(make_sigterm_callback, arguments):
    overrides = {f"model.{name}": value for name, value in (arguments | {"envs": GAMES[:2], "setting": 1}).items()}
    overrides["trainer.callbacks"] = make_sigterm_callback(STAGE_STEPS)
    with pytest.raises(metacog.RunError):
        run_recipe(overrides, output="stopped")
    resumed, expected = (metacog.load(run_recipe(overrides, output=name).path) for name in ("stopped", "uninterrupted"))
    torch.testing.assert_close(list(resumed.parameters()), list(expected.parameters()), rtol=0, atol=0)


def test_scores_are_relative_to_each_game_alone():
    sweep = {"first": GAMES[:1], "second": GAMES[1:2], "both": GAMES[:2], "unmatched": GAMES[1:]}
    overrides = {f"model.{name}": value for name, value in SMALL.items() if name != "envs"}
    overrides |= {"seeds": 2, "cohort": 2, "model.frames": 272, "model.setting": 1, "sweep": {"model.envs": sweep}}
    results = metacog.run("continual_finetune", overrides, workers=1, quiet=True)
    first, second, both, _ = cells = results.cells
    for cell, game, returns in [(first, 0, [4, 6]), (second, 1, [9, 13]), (both, 0, [3, 1]), (both, 1, [11, 6])]:
        cell.metrics[f"{GAMES[game]}/return"], cell.metrics[f"{GAMES[game]}/random_return"] = (
            np.array(returns),
            np.ones(2),
        )
    curricula, scores = compute_relative_scores(cells)
    assert [cell.name for cell in curricula] == [both.name]
    assert scores[0, -1] == pytest.approx([(0.5 + 1) / 2, (0 + 0.5) / 2])
    first.settings["model"]["frames"] += 1
    assert not compute_relative_scores(cells)[0]
    assert "space invaders" in (results.path / "figures/online_scores.svg").read_text()


def test_bf16_trains_and_the_report_shows_the_matrix():
    results = run_recipe(
        {"trainer.precision": "bf16-mixed", "model.distiller": "TeacherDistiller", "model.keep": "novel"}
    )
    assert np.isfinite(results.curves["value_loss"].dropna()).all()
    assert "after space invaders" in (results.path / "figures/stages.svg").read_text()
    assert "Forward transfer is" in (results.path / "report.html").read_text()
    assert main(["play", str(results.path), "--frames", "6"]) == 0


def test_the_sweep_of_weights_draws_a_ternary_plot():
    results = run_recipe(
        {
            "model.envs": GAMES[:2],
            "model.frames": 272,
            "model.setting": 1,
            "model.episode_cap": 3,
            "model.evaluation_frames": 1,
        },
        "continual_weights",
    )
    assert len(results.cells) == 15
    assert "feature only" in (results.path / "figures/ternary.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("continual_paper --model.distiller.feature_weight -1", "model.distiller.feature_weight: -1 is not valid"),
        ("continual --model.envs [breakout,CartPole-v1]", "Only the last dimension may differ"),
        ("continual --model.envs [breakout,freway]", "Did you mean freeway"),
        ("continual --model.envs [breakout,breakout]", "listed twice"),
        ("continual --model.store.capacity null", "needs a capacity"),
        ("continual --model.joint true", "Set model.store and model.distiller to null"),
        ("continual --model.rehearsal ExperienceReplay --model.store.capacity 35", "at least 36"),
        ("continual --model.setting 1 --model.keep confident", "needs a wager"),
    ],
)
def test_invalid_options_get_short_errors_before_training(arguments, message, capsys, working_directory):
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (working_directory / "runs").exists()
