"""The real substrates, and their installation."""

import importlib.util
import subprocess
import sys
from collections import namedtuple
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from reference_substrate import RepeatableSubstrate, compare_episodes

from metacog import meltingpot_setup
from metacog.cli import main
from metacog.rl.simulators import Simulator
from metacog.tasks import MultiAgent
from metacog.tasks.marl.scripted import list_scripted_policies
from metacog.tasks.marl.substrate import Substrate, average_tiles

pytestmark = pytest.mark.usefixtures("working_directory")
needs_meltingpot = pytest.mark.usefixtures("require_meltingpot")

Version = namedtuple("Version", "major minor")


@pytest.fixture
def simulate_installation(monkeypatch):
    def patch_modules(python, installed):
        find_spec = importlib.util.find_spec

        def find_patched_spec(name, *arguments):
            return name in installed if name in ("dmlab2d", "meltingpot") else find_spec(name, *arguments)

        monkeypatch.setattr("importlib.util.find_spec", find_patched_spec)
        patched_sys = type("Sys", (), {"version_info": Version(*python), "executable": sys.executable})
        monkeypatch.setattr(meltingpot_setup, "sys", patched_sys)

    return patch_modules


@needs_meltingpot
@pytest.mark.parametrize(
    ("recipe", "players", "precision"), [("marl_cooperative", 2, "bf16-mixed"), ("marl_paper", 1, "32-true")]
)
def test_a_substrate_trains_and_is_rendered(run_recipe, recipe, players, precision):
    overrides = {"model.env": "coins", "model.frames": 40, "model.episodes": 1, "model.players": players}
    overrides |= {"model.scripted_policy": 1, "model.games": 4 if players > 1 else 1}
    results = run_recipe(overrides | {"trainer.precision": precision}, recipe)
    scores = results.table.set_index("metric").value
    assert np.isfinite(results.curves["policy_loss"]).all()
    assert 1 < scores["entropy"] < np.log(7)
    assert scores["return"] == pytest.approx(scores.filter(like="return_of_player").sum() / players)
    assert main(["play", str(results.path), "--frames", "5"]) == 0
    with Image.open(results.path / "play.gif") as gif:
        assert (gif.n_frames, gif.size) == (5, (240 + 130, 240))
    assert not {"meltingpot", "tensorflow", "jax"} & set(sys.modules)


@needs_meltingpot
def test_random_play_on_harvest_rewards_the_two_players_that_start_among_the_apples():
    with closing(MultiAgent("commons_harvest__closed").source.open_test(1)) as collector:
        list_scripted_policies(8)[0].play_episode(collector, action_count=8)
    assert collector.step_count == 1000
    assert collector.frame.observations.shape == (7, 11, 11, 3)
    assert collector.returns[:2].sum() > 20


@needs_meltingpot
@pytest.mark.parametrize(
    ("name", "layout", "step_count"),
    [
        ("commons_harvest__closed", "\nWWWWWWWWW\nWAAAAAAQW\nWAAAAAAQW\nWAAAAA  W\nWPPPPPPPW\nWWWWWWWWW", 200),
        ("territory__inside_out", "\n" + "\n".join(["RRRRRRRRRRR", "RPRPRPRPRPR", "RRRRRRRRRRR"]), 100),
        ("chemistry__three_metabolic_cycles_with_plentiful_distractors", "\nabchx\n~123~\n456hx", 60),
    ],
    ids=["harvest", "territory", "chemistry"],
)
def test_a_substrate_has_the_episode_of_melting_pots_own(name, layout, step_count, tmp_path):
    """On small maps, since Melting Pot takes up to 20 seconds to build a whole one."""
    with closing(Simulator(partial(RepeatableSubstrate, name, tmp_path, layout), timeout=120)) as simulator:
        simulator.send_request(partial(compare_episodes, step_count=step_count))
        assert simulator.receive_response() > 0


@needs_meltingpot
def test_concurrent_games_share_a_process_and_mark_their_players(monkeypatch):
    monkeypatch.setattr("metacog.tasks.marl.episodes.cpu_count", lambda: 3)
    agent = MultiAgent("commons_harvest__closed", games=4, cooperative=True, simulators=1)
    with closing(agent.source.open_group(rank=0)) as group:
        assert [collector.environments.game_count for collector in group.collectors] == [1, 1]
        group.start_episodes(prefetch_count=0)
        rollout = group.collect_rollout(4)
    assert agent.source.training_count == 1
    assert len(rollout.states.unique(dim=0)) == len(rollout.actions.unique(dim=0)) == 4
    for numbers in rollout.states[..., 3]:
        assert numbers.unique().tolist() == list(range(8))
        assert set(numbers[7, [7, 16]].tolist()) == {1, 2}  # the two spawn points among the apples


@pytest.mark.parametrize("position", [(-1, 5), (2, 3)])
def test_a_position_outside_a_torus_is_wrapped(position):
    game, pixels = object.__new__(Substrate), np.zeros((16, 24, 3), np.uint8)
    game.marks_positions, game.position_keys = True, ["1"]
    game.lab = SimpleNamespace(observation={"WORLD.RGB": pixels, "1": np.array(position)}.get)
    assert np.argwhere(game.create_state()).tolist() == [[1, 2, 3]]


def test_observations_are_the_means_of_tiles():
    pixels = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    np.testing.assert_allclose(average_tiles(pixels), pixels.reshape(2, 8, 3, 8, 3).mean((1, 3)), atol=0.5)


@needs_meltingpot
@pytest.mark.parametrize(
    ("options", "message"),
    [("--model.env territory_inside_out", "Did you mean territory__inside_out"), ("--model.players 9", "has only 5")],
)
def test_invalid_substrate_arguments_are_refused(options, message, run_invalid_recipe):
    assert message in run_invalid_recipe("marl", options)


@pytest.mark.parametrize("command", ["run marl", "setup meltingpot"])
@pytest.mark.parametrize(
    ("python", "phrases"),
    [((3, 15), ["needs Python 3.14", "no build for Python 3.15"]), ((3, 14), ["'.[marl]'", "glibc 2.35", "macOS"])],
)
def test_a_missing_simulator_is_explained_in_one_line(simulate_installation, capsys, command, python, phrases):
    simulate_installation(python, installed=[])
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert [phrase for phrase in phrases if phrase not in line] == []


def test_missing_substrates_name_the_setup_command(simulate_installation, run_invalid_recipe):
    simulate_installation((3, 14), installed=["dmlab2d"])
    assert "lightning setup meltingpot" in run_invalid_recipe("marl", "")


@pytest.mark.parametrize(("status", "message"), [(0, "Installed Melting Pot"), (3, "failed with exit status 3")])
def test_setup_installs_with_uv_and_reports_the_outcome(simulate_installation, monkeypatch, capsys, status, message):
    commands = []

    def record_command(command, **_):
        commands.append(" ".join(command))
        return subprocess.CompletedProcess(command, status)

    simulate_installation((3, 14), installed=["dmlab2d"])
    monkeypatch.setattr(meltingpot_setup, "subprocess", type("Subprocess", (), {"run": record_command}))
    assert bool(main(["setup", "meltingpot"])) == bool(status)
    assert message in "".join(capsys.readouterr())
    assert "-m uv pip install" in commands[0]
    assert "--no-deps" in commands[0]


@needs_meltingpot
def test_setup_leaves_an_installation_unchanged(capsys):
    assert main(["setup", "meltingpot"]) == 0
    assert "left unchanged" in capsys.readouterr().out
