"""`MultiAgent` under the runner."""

import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import metacog
from metacog.cli import main
from metacog.tasks.marl.model import RESTART_NOTE

pytestmark = pytest.mark.usefixtures("working_directory")


def test_the_exported_trials_reproduce_the_metrics(run_recipe):
    results = run_recipe({"model.env": "games.UnequalLengths", "model.frames": 40, "model.episodes": 8})
    trials, scores = results.trials(), results.table.set_index("metric").value
    steps, episodes = (trials[trials[column].notna()] for column in ("entropy", "return"))
    deserved, small_error = steps.deserved.astype(bool), steps.small_error.astype(bool)
    expected = {
        "return": episodes["return"].mean(),
        "random_return": episodes.random_return.mean(),
        "scripted_return": episodes.scripted_return.mean(),
        "return_of_player_2": episodes["return"][episodes.player == 2].mean(),
        "entropy": steps.entropy.mean(),
        "wager_accuracy": np.mean((steps.log_odds > 0) == deserved),
        "wager_balanced_accuracy": balanced_accuracy_score(deserved, steps.log_odds > 0),
        "wager_auroc": roc_auc_score(deserved, steps.log_odds),
        "error_auroc": roc_auc_score(small_error, steps.log_odds),
    }
    assert scores[list(expected)].to_dict() == pytest.approx(expected)
    assert scores["scripted_return"] == 3.5  # action 1 at each of 2 and 5 steps
    assert not {"correct", "accuracy", "type2_auroc"} & {*trials.columns, *scores.index}


def test_an_episode_length_need_not_be_a_multiple_of_the_rollout(run_recipe):
    trained = run_recipe({"model.episode_length": 15, "model.scripted_policy": 0}, output="trained")
    assert trained.curves.step.max() == 160
    tested = metacog.evaluate_run(trained.path, {"model.episode_length": 3}, quiet=True)
    assert tested.trials().entropy.count() == 3 * 3 * 2  # episodes × steps × players


def test_two_ranks_share_weights_but_not_episodes_and_resume_exactly(
    run_recipe, write_user_module, make_sigterm_callback
):
    module = write_user_module("""
        class StateRecorder(lightning.Callback):
            def on_train_end(self, trainer, agent):
                state = agent.teams.state_dict(), agent.source.training_count, agent.curves["value_loss"]
                torch.save(state, f"rank{trainer.global_rank}.pt")
    """)
    overrides = {
        "trainer.accelerator": "cpu",
        "trainer.devices": 2,
        "model.popart": True,
        "model.scripted_policy": 0,
        "model.target": "SmallValueError",
    }
    overrides["trainer.callbacks"] = [make_sigterm_callback(6), f"{module}.StateRecorder"]
    with pytest.raises(metacog.RunError):
        run_recipe(overrides, output="stopped")
    resumed, whole = run_recipe(overrides, output="stopped"), run_recipe(overrides, output="whole")
    torch.testing.assert_close(*(metacog.load(r.path).state_dict() for r in (resumed, whole)), rtol=0, atol=0)
    assert resumed.table.equals(whole.table)
    assert resumed.curves.equals(whole.curves)
    assert not resumed.cells[0].notes

    weights, episode_counts, value_losses = zip(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)), strict=True)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert 4 * sum(episode_counts) == 160
    assert value_losses[0] != value_losses[1]


def test_a_killed_simulator_leaves_a_message_and_a_checkpoint(run_recipe, working_directory):
    overrides = {"model.env": "games.Failing", "model.simulators": 3, "model.episodes": 1}
    (working_directory / "fault").write_text("exit")
    with pytest.raises(metacog.RunError, match="the simulator was killed by SIGTERM"):
        run_recipe(overrides, output="out")
    (checkpoint,) = working_directory.glob("out/jobs/*/*.ckpt")
    assert torch.load(checkpoint)["global_step"] == 30  # in the middle of a training step
    results = run_recipe(overrides, output="out")
    assert results.curves["step"].tolist() == [40, 80, 140, 160]
    assert RESTART_NOTE in str(results.cells[0].notes)


def test_a_stored_run_calls_only_a_parallel_env_from_outside_its_directory(run_recipe, write_user_module):
    name = write_user_module("from games import Recall as parallel_env")
    directory = run_recipe({"model.env": f"{name}.parallel_env", "model.frames": 20}, output="out").path
    (directory / "stored.py").write_text("open('executed', 'w')")
    manifest = (directory / "run.json").read_text()
    refusals = {"out.stored.parallel_env": "never imported", "os.getcwd": "neither", "out.__main__.X": "__main__ would"}
    for env, message in refusals.items():
        (directory / "run.json").write_text(manifest.replace(f"{name}.parallel_env", env))
        with pytest.raises(ValueError, match=message):
            metacog.load(directory)
    assert not (directory.parent / "executed").exists()


def test_playing_inside_a_run_directory_imports_nothing_from_it(run_recipe, working_directory, monkeypatch):
    (library := working_directory / "library").mkdir()
    (library / "optional_game.py").write_text(
        "import contextlib\nfrom games import Recall\nwith contextlib.suppress(ImportError):\n    import optional_extra"
    )
    monkeypatch.syspath_prepend(library)
    directory = run_recipe({"model.env": "optional_game.Recall", "model.frames": 20}, output="out").path.resolve()
    sys.modules.pop("optional_game")
    (directory / "optional_extra.py").write_text("open('executed', 'w')")
    monkeypatch.chdir(directory)
    assert main(["play", "."]) == 0
    assert not (directory / "executed").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.env os.getcwd", "neither a PettingZoo"),
        ("--model.env butterfly/cooperative_pong-v5", "Did you mean butterfly/cooperative_pong-v6"),
        ("--model.env games.Continuous", "same discrete actions"),
        ("--model.env games.Recall --model.players 1", "only to Melting Pot"),
        ("--model.env games.Recall --model.cooperative true", "cooperative: applies only to Melting Pot"),
        ("--model.env games.Recall --model.scripted_policy 6", "must be less than 6"),
        ("--model.rollout 305", "must be a multiple of games"),
        ("--model.frames 10", "less than one rollout"),
        ("--model.gamma 1", "requires gamma < 1"),
    ],
)
def test_invalid_arguments_are_refused_before_training(options, message, run_invalid_recipe):
    assert message in run_invalid_recipe("marl", options)
